"""Running a method's real training step on fake tensors, which have shapes and no values, and counting their bytes."""

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from altopt import _compat
from altopt.cli.corpus import summed_loss
from altopt.cli.depth import Shortcut
from altopt.cli.method import Method, Setup
from altopt.cli.task import checkpointing_method
from altopt.low_rank.geometry import BASIS_KEYS, geometry_of, projected_geometry
from altopt.low_rank.gradient import LowRankGradient, projection_of
from altopt.low_rank.handle import handles_in
from altopt.muon.optimizer import Muon
from altopt.muon.step import MOMENTUM, scratch_bytes
from altopt.optim.optimizer import RuleOptimizer
from altopt.optim.state import settled

_LARGEST_HEAP_BLOCK = 32 << 20
"""glibc keeps smaller ones in a heap, where a forward pass's temporaries leave holes between the graph's nodes."""
_OVERHEAD = {False: (120_000_000, 3 / 8), True: (50_000_000, 1 / 8)}
"""Bytes, and a share of those temporaries, by whether the heap is trimmed. Fitted to `altopt compare` on Linux."""
_MOST_OPERATIONS = 12_000
"""A trace takes a second for every few thousand. A transformer needs under half of these, whatever its size."""


class TooManyOperationsError(Exception):
    """The model's code repeats itself for each token or each expert."""


class Job(NamedTuple):
    config: Any
    """Of a Hugging Face causal language model."""
    batch_shape: tuple[int, int]
    dtype: torch.dtype
    device: torch.device


class Needs(NamedTuple):
    """In bytes. The parts are not all alive at once."""

    weights: int
    gradients: int
    state: int
    activations: int
    """What a forward pass keeps for the backward pass, without the logits."""
    logits: int
    """With what the loss makes of them, and their gradient."""
    overhead: int
    """On a CPU, library code and what the allocator cannot reuse. Nothing is allowed for on a GPU."""
    peak: int


class _Counter(_compat.TorchDispatchMode):
    """Follows the bytes of all tensors that it is shown, and of all that are made while it is on."""

    def __init__(self, tokens: int, vocabulary: int) -> None:
        super().__init__()
        self.alive = self.peak = self.logits = self.logits_peak = self.freed_in_heap = self._operations = 0
        self._logits_size, self._vocabulary = tokens * vocabulary, vocabulary
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._operations += func.namespace == "aten"
        if self._operations > _MOST_OPERATIONS:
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
        ids = torch.zeros(job.batch_shape, dtype=torch.long)
        (optimizer,) = method.prepare(model, setup).optimizers
        weights, state = [*model.parameters(), *model.buffers()], _steady_state(optimizer)
        counter = _Counter(ids.numel(), job.config.get_text_config().vocab_size)
        for tensor in weights + state:
            counter.add(tensor)
        twins = Shortcut(model, counter).twins if shortcut else []
        with counter:
            for _ in range(min(2, setup.accumulate)):  # All but the first find gradients there already.
                counter.freed_in_heap, before = 0, counter.alive
                loss = summed_loss(model, ids, ids)
                activations, temporaries = counter.alive - counter.logits - before, counter.freed_in_heap
                loss.backward()
        grads = [param.grad for part in (model, *twins) for param in part.parameters() if param.grad is not None]
        gradients = _bytes(projection.values if (projection := projection_of(grad)) else grad for grad in grads)
        in_backward, in_step = _untraced_bytes(optimizer, bool(handles_in(model)))
        peak = max(counter.peak + in_backward, counter.alive + in_step)
    fixed, share = _OVERHEAD[any(shape.is_vocabulary for shape in map(geometry_of, _low_rank(model)) if shape)]
    overhead = fixed + int(share * temporaries) if job.device.type == "cpu" else 0
    return Needs(_bytes(weights), gradients, _bytes(state), activations, counter.logits_peak, overhead, peak + overhead)


def _steady_state(optimizer: Optimizer) -> list[Tensor]:
    """Give it the state of its second step, and return the tensors. altopt's kernels cannot run on fake tensors."""
    if isinstance(optimizer, RuleOptimizer):
        for slot in optimizer.slots():
            if slot.param.requires_grad:
                optimizer.state[slot.param] = settled(slot, optimizer.layout_of(slot), {}) | {"step": 1}
    else:
        for param in (param for group in optimizer.param_groups for param in group["params"]):
            param.grad = torch.zeros_like(param)
        optimizer.step()
        optimizer.zero_grad()
    return [value for state in optimizer.state.values() for value in state.values() if isinstance(value, Tensor)]


def _untraced_bytes(optimizer: Optimizer, in_backward: bool) -> tuple[int, int]:
    """What a refresh or Muon's iteration adds, in the backward pass and in the step. Neither can be traced."""
    if isinstance(optimizer, Muon):
        return 0, scratch_bytes([slot for slot in optimizer.slots() if MOMENTUM in optimizer.state[slot.param]])
    slots = [slot for slot in optimizer.slots() if geometry_of(slot)] if isinstance(optimizer, RuleOptimizer) else []
    states = [optimizer.state[slot.param] for slot in slots]
    bases = _bytes(state[key] for state in states for key in BASIS_KEYS.values() if key in state)
    formed = [slot.param.numel() for slot in slots if not projected_geometry(slot).is_vocabulary]
    largest = 4 * max(formed, default=0)
    return (bases + largest, 0) if in_backward else (0, largest)


def _low_rank(model: Any) -> list[Any]:
    return [slot for handle in handles_in(model) for slot in handle.optimizer.slots()]


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
