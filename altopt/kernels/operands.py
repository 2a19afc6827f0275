"""What stands for tensors and numbers while a plan is written.

An operand is a tensor on the "meta" device: it has a dtype, a shape and strides, and can be sliced and viewed, but it
has no values. Its address is a placeholder, whose high bits say which tensor is meant and whose low bits say where in
it. Each run of the plan replaces those by real addresses, as a linker does.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from altopt import _compat

OFFSET_BITS = 40
ALIGNMENT = 16
"""Kernels are chosen by whether an address is a multiple of this, so a placeholder keeps the remainder."""


@dataclass(frozen=True, slots=True)
class Number:
    """A value that may change from run to run, such as a rate. `index` is its place among a run's numbers."""

    index: int
    kind: type
    factor: float = 1

    def __bool__(self) -> NoReturn:
        raise TypeError("a plan cannot depend on a number that changes from step to step")


class AddressSpace:
    """It makes operands, as views of one huge meta tensor for each dtype."""

    def __init__(self) -> None:
        self._wholes: dict[torch.dtype, Tensor] = {}

    def operand(self, start: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
        if dtype not in self._wholes:
            with torch.inference_mode(False):  # A tensor from inference mode does not count its writes.
                self._wholes[dtype] = torch.empty((1 << 62) // dtype.itemsize, dtype=dtype, device="meta")
        return self._wholes[dtype].as_strided(shape, strides, start // dtype.itemsize)

    def check_unwritten(self) -> None:
        if any(map(_compat.version_of, self._wholes.values())):
            raise RuntimeError("an operand has no values, so writing to it does nothing; use plan.call")


def address(operand: Tensor | None) -> int:
    """The placeholder for the operand's address, or 0 for None."""
    if operand is None:
        return 0
    start = int(operand.storage_offset()) * operand.itemsize
    if not start >> OFFSET_BITS:
        raise RuntimeError("a plan takes only its own operands and views of them; compute new tensors in plan.call")
    return start


@dataclass(frozen=True, slots=True)
class View:
    """An operand that a torch call takes."""

    tensor: int
    """Which of a run's tensors it is a view of."""
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype

    def of(self, tensor: Tensor) -> Tensor:
        """Only scratch, which is bytes, is viewed as another dtype."""
        typed = tensor if tensor.dtype is self.dtype else tensor.view(self.dtype)
        return typed.as_strided(self.shape, self.strides, typed.storage_offset() + self.offset // typed.itemsize)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `function` applied to all that is in it, through lists, tuples and named tuples."""
    if not isinstance(value, list | tuple):
        return function(value)
    return getattr(type(value), "_make", type(value))([map_leaves(function, item) for item in value])


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []
