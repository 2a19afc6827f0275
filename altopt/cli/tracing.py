"""Running a method's real training step on fake tensors, which have shapes and no values, and counting their bytes."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from altopt import _compat
from altopt.cli import narrow
from altopt.cli.corpus import summed_loss
from altopt.cli.counter import Counter
from altopt.cli.depth import Shortcut
from altopt.cli.four_bits import shrink_frozen_layers
from altopt.cli.heads import HeadNeeds, chunked_head, loss_of_stand_in
from altopt.cli.method import Method, Section, Setup
from altopt.cli.task import checkpointing_method
from altopt.cli.training import state_tensors
from altopt.low_rank.experts import EXPERT_VALUES
from altopt.low_rank.geometry import BASIS_KEYS, geometry_of
from altopt.low_rank.gradient import projection_of
from altopt.low_rank.handle import handles_in
from altopt.low_rank.subspace import choosing_bytes, further_bytes, reading_is_free
from altopt.muon.momentum import MOMENTUM
from altopt.muon.optimizer import Muon
from altopt.muon.step import scratch_bytes
from altopt.narrow.model import narrow_weights_of
from altopt.optim.optimizer import RuleOptimizer
from altopt.optim.state import settled

_OVERHEAD = 120_000_000, 3 / 8
"""Bytes, and a share of the temporaries that a forward pass frees in the heap. They are fitted on Linux."""
_SHARE_FOR_ADAPTERS_IN_TRL = 1 / 4
"""Adapters add many temporaries that fit in the same holes."""
_GPU_ALLOWANCE = 1_000_000_000
"""This is not measured. Without it, a job would be said to fit that leaves no room for the CUDA context."""


class Job(NamedTuple):
    config: Any
    batch_shape: tuple[int, int]
    dtype: torch.dtype
    device: torch.device
    passes: dict[Any, tuple[int, ...]]
    """Set-ups that differ only in their optimizer's step share one trace, which is kept here."""
    in_trl: bool = False
    autocast: bool = False


class Needs(NamedTuple):
    """Sizes in bytes. The parts are not all alive at once, and `logits` has the loss's copies and their gradient."""

    weights: int
    gradients: int
    state: int
    activations: int
    logits: int
    overhead: int
    peak: int
    host: int
    disk: int
    """These two are for the floats of narrow weights, and no part of the peak."""


def trace(method: Method, setup: Setup, job: Job, *, shortcut: bool) -> Needs:
    from transformers import AutoModelForCausalLM
    from transformers.initialization import no_init_weights

    with _compat.fake_tensors(), job.device, narrow.without_values():
        with no_init_weights():  # Some initialisers read values.
            model = AutoModelForCausalLM.from_config(job.config, dtype=job.dtype, trust_remote_code=False).train()
        model.tie_weights()
        if setup.checkpointing:
            getattr(model, checkpointing_method())()
        (optimizer,) = method.prepare(model, setup).optimizers
        if method.has_four_bits:
            shrink_frozen_layers(model)
        state, coded = _steady_state(optimizer), narrow_weights_of(model)
        if coded:
            narrow.begin_updates(optimizer)
        weights = [*(tensor for param in model.parameters() for tensor in narrow.tensors_of(param)), *model.buffers()]
        head = chunked_head(model, optimizer, math.prod(job.batch_shape), job.in_trl, job.autocast)
        kind = len(weights), method.has_four_bits, head, (is_low_rank := bool(handles_in(model)))
        job.passes[kind] = job.passes.get(kind) or _passes(model, head, weights + state, setup, job, shortcut)
    gradients, activations, logits, temporaries, in_passes, in_step = job.passes[kind]
    # Neither a refresh nor Muon's iteration can be traced. The low-rank pass refreshes during backward.
    slots = optimizer.slots() if isinstance(optimizer, RuleOptimizer) else []
    projected = {slot.param: shape for slot in slots if (shape := geometry_of(slot))}
    sizes = [
        (param.numel(), shape.height * shape.width) for param, shape in projected.items() if not shape.is_vocabulary
    ]
    formed = 4 * max((min(whole, max(matrix, EXPERT_VALUES)) for whole, matrix in sizes), default=0)
    if isinstance(optimizer, Muon):
        whole = (slot for slot in slots if slot.param not in projected)
        in_step += scratch_bytes([slot for slot in whole if MOMENTUM in optimizer.state[slot.param]])
    if is_low_rank:
        bases = (optimizer.state[param].get(key) for param in projected for key in BASIS_KEYS.values())
        new_bases, choosing = sum(basis.nbytes for basis in bases if basis is not None), 0
        in_passes += formed + new_bases
        if setup.rank and not reading_is_free(job.device):
            in_passes += further_bytes(gradients + new_bases, setup.rank)
            choosing = choosing_bytes(gradients, setup.rank)
        in_step += max(choosing, narrow.merge_bytes(coded))
    else:
        in_step += formed
    fixed, share = _OVERHEAD
    share = _SHARE_FOR_ADAPTERS_IN_TRL if job.in_trl and method.section is Section.ADAPTERS else share
    overhead = fixed + int(share * temporaries) if job.device.type == "cpu" else _GPU_ALLOWANCE
    weight_bytes, state_bytes = (sum(tensor.nbytes for tensor in tensors) for tensors in (weights, state))
    peak = weight_bytes + state_bytes + max(in_passes, in_step) + overhead
    elsewhere = narrow.host_and_disk(coded, job.device)
    return Needs(weight_bytes, gradients, state_bytes, activations, logits, overhead, peak, *elsewhere)


def _passes(
    model: Any, head: HeadNeeds | None, held: list[Tensor], setup: Setup, job: Job, shortcut: bool
) -> tuple[int, ...]:
    """What the forward and backward passes of a step need, beyond what is `held` all the time."""
    ids = torch.zeros(job.batch_shape, dtype=torch.long)
    counter = Counter(ids.numel(), job.config.get_text_config().vocab_size, is_limited=not job.passes)
    for tensor in held:
        counter.add(tensor)
    base, twins = counter.alive, Shortcut(model, counter).twins if shortcut else []
    with counter:
        for _ in range(min(2, setup.accumulate)):  # All but the first find gradients there already.
            counter.freed_in_heap, counter.operations, before = 0, 0, counter.alive
            with torch.autocast(job.device.type, torch.bfloat16, enabled=job.autocast):
                loss = loss_of_stand_in(model, ids, head, counter) if head else summed_loss(model, ids, ids)
            activations, temporaries = counter.alive - counter.logits - before, counter.freed_in_heap
            loss.backward()
    grads = [param.grad for part in (model, *twins) for param in part.parameters() if param.grad is not None]
    gradients = sum((projection.values if (projection := projection_of(grad)) else grad).nbytes for grad in grads)
    return gradients, activations, counter.logits_peak, temporaries, counter.peak - base, counter.alive - base


def _steady_state(optimizer: Optimizer) -> list[Tensor]:
    """Allocate the state of a second step, and return its tensors. altopt's kernels cannot run on fake tensors."""
    if isinstance(optimizer, RuleOptimizer):
        for slot in (slot for slot in optimizer.slots() if slot.param.requires_grad):
            optimizer.state[slot.param] = settled(slot, optimizer.layout_of(slot), {}) | {"step": 1}
    else:
        for param in (param for group in optimizer.param_groups for param in group["params"]):
            param.grad = torch.zeros_like(param)
        optimizer.step()
        optimizer.zero_grad()
    return state_tensors(optimizer)
