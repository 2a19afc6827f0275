"""The jobs of a sampled backward pass. Their records are in csrc/common/sampling.h."""

from typing import NamedTuple

import torch
from torch import Tensor

from altopt.kernels.jobs.records import RecordFormat
from altopt.kernels.jobs.tensors import DTYPE_CODES, address, check_tensor

_ROWS = "*matrix *chosen dtype stride height width"
NORMS_RECORD = RecordFormat(f"{_ROWS} *norms")
DRAW_RECORD = RecordFormat("*scores *factors *survivors *chosen *scale *drawn *probabilities size slots target offset")
GATHER_RECORD = RecordFormat(f"{_ROWS} *scale *out")

CERTAIN = 1 << 32
"""Probabilities are whole multiples of 1 / CERTAIN, so that their running sum is exact in any order."""


class Rows(NamedTuple):
    """`matrix[index]`, not yet gathered. The index comes from a draw, and is trusted to be in range."""

    matrix: Tensor
    chosen: Tensor | None = None

    @property
    def height(self) -> int:
        return (self.matrix if self.chosen is None else self.chosen).shape[0]

    @property
    def width(self) -> int:
        return self.matrix.shape[1]

    def check(self) -> None:
        matrix = self.matrix
        if matrix.dim() != 2 or (matrix.stride(1) != 1 and self.width > 1):
            raise ValueError(f"a tensor of shape {tuple(matrix.shape)} and strides {matrix.stride()} has no dense rows")
        check_tensor("the matrix", matrix, matrix.device, matrix.shape, contiguous=False)
        if self.chosen is not None:
            check_tensor("the row index", self.chosen, matrix.device, (self.height,), torch.int64)

    def fields(self) -> tuple[int, ...]:
        matrix = self.matrix
        dtype = DTYPE_CODES[matrix.dtype]
        return matrix.data_ptr(), address(self.chosen), dtype, matrix.stride(0), self.height, self.width


class Draw(NamedTuple):
    """A fixed number of slots: the drawn items in order, then as many others as fill them, with a scale of zero.

    If any score is not finite, every slot has a scale of NaN: an overflow must not be dropped by chance.
    """

    chosen: Tensor
    scale: Tensor
    """One over the probability."""
    drawn: Tensor
    """How many slots hold a drawn item."""
    probabilities: Tensor
    """Of every item, drawn or not."""


class DrawJob(NamedTuple):
    """Lay the probabilities end to end, and draw the items under `offset`, `offset + CERTAIN`, and so on."""

    scores: Tensor
    factors: Tensor | None
    """Multiplies `scores`, in fp64."""
    target: int
    """What the probabilities add up to, in units of 1 / CERTAIN."""
    survivors: Tensor | None
    """Multiplies `target`: a count that only the device knows."""
    offset: int
    out: Draw

    def check(self) -> None:
        device, shape = self.scores.device, (self.scores.numel(),)
        check_tensor("the scores", self.scores, device, shape, torch.float32)
        if self.factors is not None:
            check_tensor("the scores' factors", self.factors, device, shape, torch.float32)
        if self.survivors is not None:
            check_tensor("the count of survivors", self.survivors, device, (), torch.int64)

    def record(self) -> bytes:
        tensors = (self.scores, self.factors, self.survivors, *self.out)
        return DRAW_RECORD.pack(
            *map(address, tensors), self.scores.numel(), self.out.chosen.numel(), self.target, self.offset
        )
