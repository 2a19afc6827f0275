"""The job of one tensor, or of a run of its blocks."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from altopt.kernels import codec, nibbles
from altopt.kernels.operands import address
from altopt.kernels.operation import Operation
from altopt.kernels.random import SEED_RECORD, Seed
from altopt.kernels.records import Record
from altopt.kernels.tensors import DTYPE_CODES, check_tensor

BLOCK_SIZES = {32: codec.BLOCK_SIZE, 8: codec.BLOCK_SIZE, 4: nibbles.BLOCK_SIZE}
"""The number of values that share a scale, for each width of the momentum."""
MOMENTUM_RECORD = Record(
    "MomentumRecord",
    "pointer grad momentum absmax direction norms skipped; int size grad_dtype direction_dtype bits nesterov; "
    f"double beta; {SEED_RECORD.member('seed')}",
)
momentum_update = Operation("momentum", "momentum_update", MOMENTUM_RECORD, flags_per_job=1)


class MomentumJob(NamedTuple):
    """`M ← β·M + (1 − β)·G`. An entry whose square is not finite keeps its momentum, and has a direction of zero.

    All tensors are flat and contiguous.
    """

    grad: Tensor
    momentum: Tensor
    absmax: Tensor | None
    """It is None for a momentum of 32 bits."""
    direction: Tensor
    """It receives the new, unrounded `M`; with `nesterov`, `β·M + (1 − β)·G` of that."""
    norms: Tensor
    """It receives the direction's Euclidean norm in each block. Sums of squares could leave fp32's range."""
    bits: int
    nesterov: bool
    beta: float
    seed: Seed

    def check(self) -> None:
        size, blocks = len(self.grad), codec.block_count(len(self.grad), BLOCK_SIZES[self.bits])
        check_tensor("the gradient", self.grad, (size,))
        check_tensor("the direction", self.direction, (size,))
        check_tensor("the norms", self.norms, (blocks,), torch.float32)
        if (self.absmax is None) != (self.bits == 32) or (self.bits == 4 and size % 2):
            raise ValueError("codes need their absolute maxima, and 4-bit ones come in pairs")
        stored = (size // 2 if self.bits == 4 else size,)
        check_tensor("the momentum", self.momentum, stored, torch.float32 if self.absmax is None else torch.uint8)
        if self.absmax is not None:
            check_tensor("the absolute maxima", self.absmax, (blocks,), torch.float32)

    def row(self, skipped: int) -> tuple[Any, ...]:
        dtypes = DTYPE_CODES[self.grad.dtype], DTYPE_CODES[self.direction.dtype]
        return *map(address, self[:5]), skipped, len(self.grad), *dtypes, *self[5:8], *self.seed
