"""What a format is, and the plainest one."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor


@dataclass(frozen=True)
class Format:
    """A moment is a tensor of values in its own shape and, if the format has blocks, an fp32 scale for each block.

    All zeros must mean a moment of zero. `encode` and `decode` take flat tensors that start on a block's edge.
    """

    signed: bool
    dtype: ClassVar[torch.dtype]
    packing: ClassVar[int] = 1
    """How many neighbours in a row share a stored element. It divides a row's length."""

    @property
    def block(self) -> int:
        """How many values, in row-major order, share a scale; 0 for a format without scales."""
        return 0

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], shape[-1] // self.packing) if shape else ()

    def decode(self, values: Tensor, scales: Tensor) -> Tensor:
        raise NotImplementedError

    def encode(self, moment: Tensor, scales: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The nearest values, and the scales: the given ones, or else those that suit the moment."""
        raise NotImplementedError


class Float32(Format):
    dtype = torch.float32

    def decode(self, values: Tensor, scales: Tensor) -> Tensor:
        return values.float()

    def encode(self, moment: Tensor, scales: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return moment, moment.new_empty(0)
