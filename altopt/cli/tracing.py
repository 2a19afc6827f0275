"""Running a method's real training step on fake tensors, which have shapes and no values, and counting their bytes."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from altopt import _compat
from altopt.cli.corpus import summed_loss
from altopt.cli.depth import Shortcut
from altopt.cli.method import Method, Setup
from altopt.cli.task import checkpointing_method
from altopt.cli.training import state_tensors
from altopt.low_rank.geometry import BASIS_KEYS, geometry_of
from altopt.low_rank.gradient import LowRankGradient, projection_of
from altopt.low_rank.handle import handles_in
from altopt.muon.momentum import MOMENTUM
from altopt.muon.optimizer import Muon
from altopt.muon.step import scratch_bytes
from altopt.optim.optimizer import RuleOptimizer
from altopt.optim.state import settled

_LARGEST_HEAP_BLOCK = 32 << 20
"""glibc keeps smaller ones in a heap, where a forward pass's temporaries leave holes between the graph's nodes."""
_OVERHEAD = 120_000_000, 3 / 8
"""Bytes, and a share of those temporaries. They are fitted on Linux."""
_GPU_ALLOWANCE = 1_000_000_000
"""This is not measured. Without it, a job would be said to fit that leaves no room for the CUDA context."""
_MOST_OPERATIONS = 20_000
"""The first set-up's passes may take this many, at a few thousand a second. The others take about as many as it."""


class TooManyOperationsError(Exception):
    """The model's code repeats itself for each token or each expert."""


class Job(NamedTuple):
    config: Any
    batch_shape: tuple[int, int]
    dtype: torch.dtype
    device: torch.device
    passes: dict[tuple[int, bool], tuple[int, ...]]
    """Set-ups that differ only in their optimizer's step share one trace, which is kept here."""


class Needs(NamedTuple):
    """Sizes in bytes. The parts are not all alive at once, and `logits` has the loss's copies and their gradient."""

    weights: int
    gradients: int
    state: int
    activations: int
    logits: int
    overhead: int
    peak: int


class _Counter(_compat.TorchDispatchMode):
    """It follows the bytes of all tensors that it is shown, and of all that are made while it is on."""

    def __init__(self, tokens: int, vocabulary: int, is_limited: bool) -> None:
        super().__init__()
        self.alive = self.peak = self.logits = self.logits_peak = self.freed_in_heap = self.operations = 0
        self._logits_size, self._vocabulary, self._is_limited = tokens * vocabulary, vocabulary, is_limited
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operations += func.namespace == "aten"
        if self._is_limited and self.operations > _MOST_OPERATIONS:
            raise TooManyOperationsError("its code loops in Python, for too long; a shorter --length may do")
        if func is _compat.GROUPED_PRODUCT and args[0].dtype is torch.float32:  # Only its fake insists on bf16.
            result = func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **(kwargs or {})).float()
        else:
            result = func(*args, **(kwargs or {}))
        for tensor in _compat.tree_flatten(result)[0]:
            if isinstance(tensor, Tensor) and not isinstance(tensor, LowRankGradient):
                self.add(tensor, tensor.numel() == self._logits_size and tensor.shape[-1] == self._vocabulary)
        return result

    def add(self, tensor: Tensor, is_logits: bool = False) -> None:
        if (storage := tensor.untyped_storage()) not in self._seen:
            self._seen.add(storage)
            self._count(size := storage.nbytes(), is_logits)
            weakref.finalize(storage, self._count, -size, is_logits)

    def _count(self, size: int, is_logits: bool) -> None:
        self.alive, self.logits = self.alive + size, self.logits + size * is_logits
        self.freed_in_heap -= size * (-_LARGEST_HEAP_BLOCK < size < 0)
        self.peak, self.logits_peak = max(self.peak, self.alive), max(self.logits_peak, self.logits)


def trace(method: Method, setup: Setup, job: Job, *, shortcut: bool) -> Needs:
    from transformers import AutoModelForCausalLM
    from transformers.initialization import no_init_weights

    with _compat.fake_tensors(), job.device:
        with no_init_weights():  # Some initialisers read values.
            model = AutoModelForCausalLM.from_config(job.config, dtype=job.dtype, trust_remote_code=False).train()
        model.tie_weights()
        if setup.checkpointing:
            getattr(model, checkpointing_method())()
        (optimizer,) = method.prepare(model, setup).optimizers
        weights, state = [*model.parameters(), *model.buffers()], _steady_state(optimizer)
        kind = len(weights), (is_low_rank := bool(handles_in(model)))
        job.passes[kind] = job.passes.get(kind) or _passes(model, weights + state, setup, job, shortcut)
    gradients, activations, logits, temporaries, in_passes, in_step = job.passes[kind]
    # Neither a refresh nor Muon's iteration can be traced. The low-rank pass refreshes during backward.
    slots = optimizer.slots() if isinstance(optimizer, RuleOptimizer) else []
    projected = {slot.param: shape for slot in slots if (shape := geometry_of(slot))}
    formed = 4 * max((param.numel() for param, shape in projected.items() if not shape.is_vocabulary), default=0)
    if isinstance(optimizer, Muon):
        whole = (slot for slot in slots if slot.param not in projected)
        in_step += scratch_bytes([slot for slot in whole if MOMENTUM in optimizer.state[slot.param]])
    if is_low_rank:
        bases = (optimizer.state[param].get(key) for param in projected for key in BASIS_KEYS.values())
        in_passes += formed + sum(basis.nbytes for basis in bases if basis is not None)
    else:
        in_step += formed
    fixed, share = _OVERHEAD
    overhead = fixed + int(share * temporaries) if job.device.type == "cpu" else _GPU_ALLOWANCE
    weight_bytes, state_bytes = (sum(tensor.nbytes for tensor in tensors) for tensors in (weights, state))
    peak = weight_bytes + state_bytes + max(in_passes, in_step) + overhead
    return Needs(weight_bytes, gradients, state_bytes, activations, logits, overhead, peak)


def _passes(model: Any, held: list[Tensor], setup: Setup, job: Job, shortcut: bool) -> tuple[int, ...]:
    """What the forward and backward passes of a step need, beyond what is `held` all the time."""
    ids = torch.zeros(job.batch_shape, dtype=torch.long)
    counter = _Counter(ids.numel(), job.config.get_text_config().vocab_size, is_limited=not job.passes)
    for tensor in held:
        counter.add(tensor)
    base, twins = counter.alive, Shortcut(model, counter).twins if shortcut else []
    with counter:
        for _ in range(min(2, setup.accumulate)):  # All but the first find gradients there already.
            counter.freed_in_heap, counter.operations, before = 0, 0, counter.alive
            loss = summed_loss(model, ids, ids)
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
