"""A parameter together with its place in an optimizer, and what it must be for a kernel to step it."""

from collections.abc import Sequence
from itertools import count, repeat
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from altopt import _compat
from altopt.kernels.tensors import DTYPE_CODES, check_addressable, has_overlap
from altopt.narrow.tensor import NarrowWeight
from altopt.optim.shards import is_dtensor, is_misplaced_for, local

Group = dict[str, Any]
WHAT_WORKS = (
    "every optimizer works with DDP and FSDP2 (fully_shard); AdamW8bit, GaLore and projected Muon also with tensor "
    "parallelism; and plain AdamW8bit with ZeRO-1 and ZeRO-2"
)


class Location(NamedTuple):
    """Where a parameter is in `param_groups`. It is no reference to it: Accelerate replaces the parameters."""

    position: int
    """The index among all the optimizer's parameters."""
    group_number: int
    index_in_group: int

    def slot(self, groups: Sequence[Group]) -> "Slot":
        """The slot at this location, without its gradient."""
        group = groups[self.group_number]
        return Slot(group["params"][self.index_in_group], None, group, *self)


class Slot(NamedTuple):
    """A parameter with its gradient and its group. Each step makes its slots anew."""

    param: Tensor
    grad: Tensor | None
    group: Group
    position: int
    group_number: int
    index_in_group: int
    condensed: bool = False
    """Whether `grad` is in a form of its rule's own, and not of the parameter's shape."""

    @property
    def location(self) -> Location:
        return Location(self.position, self.group_number, self.index_in_group)

    @property
    def name(self) -> str:
        """How error messages refer to the parameter."""
        names = self.group.get("param_names", ())
        label = repr(names[self.index_in_group]) if len(names) == len(self.group["params"]) else self.position
        return f"parameter {label} (shape {tuple(self.param.shape)})"


def slots_of(groups: Sequence[Group], first_group: int = 0) -> list[Slot]:
    slots: list[Slot] = []
    skipped = sum(len(group["params"]) for group in groups[:first_group])
    for number, group in enumerate(groups[first_group:], first_group):
        grads, positions = map(attrgetter("grad"), group["params"]), count(skipped + len(slots))
        fields = zip(group["params"], grads, repeat(group), positions, repeat(number), count(), repeat(False))
        slots += map(tuple.__new__, repeat(Slot), fields)  # This takes a third of the time of `Slot(...)`.
    return slots


def moved_part(param: Tensor) -> Tensor:
    """What a step writes to: this process's part of the parameter, or a narrow weight's pending update."""
    return param.store.update if type(param) is NarrowWeight else local(param)


def check_slot(slot: Slot) -> None:
    param, grad = slot.param, slot.grad
    if grad is not None and grad.layout is not torch.strided:
        raise ValueError(f"{slot.name} has a sparse gradient; altopt needs dense ones (sparse=False)")
    if param.dtype not in DTYPE_CODES or (grad is not None and grad.dtype not in DTYPE_CODES):
        found = param.dtype if param.dtype not in DTYPE_CODES or grad is None else grad.dtype
        raise TypeError(f"{slot.name} or its gradient is {found}; altopt steps float32, bfloat16 and float16")
    check_placement(slot)
    if has_overlap(moved_part(param)):
        raise ValueError(f"{slot.name} has elements that share memory; clone it")
    misfits = grad is not None and not slot.condensed and local(grad).shape != local(param).shape
    if grad is not None and (grad.device != param.device or misfits):
        raise ValueError(f"{slot.name} on {param.device} has a gradient of shape {tuple(grad.shape)} on {grad.device}")
    check_addressable(slot.name, moved_part(param))
    if grad is not None:
        check_addressable(f"the gradient of {slot.name}", local(grad))


def check_placement(slot: Slot) -> None:
    param: Any = slot.param
    if not vars(param).keys().isdisjoint(_compat.FLATTENED_MARKS):
        raise ValueError(f"{slot.name} was flattened by FSDP1 or ZeRO-3; {WHAT_WORKS}")
    if is_dtensor(param) and any(placement.is_partial() for placement in param.placements):
        raise ValueError(f"{slot.name} is placed as {param.placements}, a sum that is yet to be taken; redistribute it")
    if is_dtensor(slot.grad) and not is_dtensor(param):
        raise ValueError(f"{slot.name} is a plain tensor, and its gradient a DTensor")


def with_gradient_in_place(slot: Slot) -> Slot:
    """Under sequence parallelism a norm's gradient arrives as partial sums. Every process must call this."""
    param: Any = slot.param
    grad: Any = slot.grad
    return slot._replace(grad=grad.redistribute(placements=param.placements)) if is_misplaced_for(param, grad) else slot
