"""A parameter in its optimizer, and the description of the state it keeps."""

import math
from itertools import count, repeat
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from altopt.optim.shards import is_dtensor, own_shape, shard_of


class Slot(NamedTuple):
    """Made anew for each step: Accelerate replaces the parameters inside `param_groups`."""

    param: Tensor
    grad: Tensor | None
    group: dict[str, Any]
    position: int
    """The index among all the optimizer's parameters."""
    index_in_group: int
    low_rank: bool = False
    """Whether `grad` is projected already."""

    @property
    def name(self) -> str:
        """For messages."""
        names = self.group.get("param_names", ())
        label = repr(names[self.index_in_group]) if len(names) == len(self.group["params"]) else self.position
        return f"parameter {label} (shape {tuple(self.param.shape)})"


class Field(NamedTuple):
    """A state tensor, which starts as zeros. Its shape is that of the whole tensor, however it is sharded."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    split: bool = False
    """Where the parameter is sharded, so is this tensor's first dimension; otherwise every process has all of it."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def local_shape(self, param: Tensor) -> tuple[int, ...]:
        return own_shape(shard_of(param) if self.split else None, self.shape)


Layout = dict[str, Field | int]
"""A parameter's state keys: tensors, and counts with their initial values. Distributed checkpoints take no other."""


def group_slots(group: dict[str, Any], start: int) -> list[Slot]:
    params = group["params"]
    fields = zip(params, map(attrgetter("grad"), params), repeat(group), count(start), count(), repeat(False))
    return list(
        map(tuple.__new__, repeat(Slot), fields)
    )  # A third of the time of `Slot(...)`, for thousands of adapters.


def check_placement(slot: Slot) -> None:
    param = slot.param
    if any(hasattr(param, mark) for mark in ("_fsdp_flattened", "_is_flat_param", "ds_id")):
        raise ValueError(f"{slot.name} was flattened by FSDP1 or ZeRO; altopt works with DDP and FSDP2 (fully_shard)")
    try:
        shard_of(param)
    except ValueError as reason:
        raise ValueError(f"{slot.name} {reason}") from None
    if is_dtensor(slot.grad) and getattr(slot.grad, "placements", None) != getattr(param, "placements", None):
        raise ValueError(f"{slot.name} and its gradient are sharded in different ways")
