"""The job of one weight in GaLore's residual, oriented as in `projection/spec.py`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from altopt.kernels.operands import address
from altopt.kernels.operation import Operation
from altopt.kernels.records import Record
from altopt.kernels.tensors import check_tensor

RESIDUAL_RECORD = Record(
    "ResidualRecord",
    "pointer low_rank direction row_squares row_scale sums last_norm; int stack rows rank; "
    "double negligible growth_limit",
)
measure_residual = Operation("residual", "measure_residual", RESIDUAL_RECORD, oracle_takes_slabs=False, oracle_bytes=8)
"""It fills `row_scale` and `sums`."""
fold_residual = Operation("residual", "fold_residual", RESIDUAL_RECORD, oracle_takes_slabs=False, oracle_bytes=12)
"""It limits `row_scale`, advances `last_norm`, and takes out of `direction` what the scaled gradient adds again."""
NORM_EPS = 1e-8
GROWTH_LIMIT = 1.01
NO_LIMIT = 0.0


def negligible_share(grad_dtype: torch.dtype) -> float:
    """Below this share of the gradient's norm, a residual may be nothing but rounding."""
    return 3e-2 if grad_dtype is torch.bfloat16 else 1e-3


class ResidualJob(NamedTuple):
    """Two operations share this job, so that shards can add up `sums` between them."""

    low_rank: Tensor
    direction: Tensor
    row_squares: Tensor
    row_scale: Tensor
    sums: Tensor
    """For each matrix, the squared norms of the residual's update, the residual and the gradient, in the widest float.

    The last is infinite if a row was left out, so that such a step is not remembered.
    """
    last_norm: Tensor
    """One for each matrix: the limited norm of the last residual update, or 0 before the first."""
    negligible: float = negligible_share(torch.float32)
    growth_limit: float = GROWTH_LIMIT

    def check(self) -> None:
        shape = self.low_rank.shape
        if len(shape) not in (2, 3):
            raise ValueError(f"the low-rank gradient has shape {tuple(shape)}, not that of a matrix or a stack")
        check_tensor("the low-rank gradient", self.low_rank, shape, torch.float32)
        check_tensor("the direction", self.direction, shape, torch.float32)
        check_tensor("row_squares", self.row_squares, shape[:-1], torch.float32)
        check_tensor("row_scale", self.row_scale, shape[:-1], torch.float32)
        narrow = self.sums.dtype is torch.float32  # Only on a device without fp64, where the oracle runs.
        check_tensor("sums", self.sums, (*shape[:-2], 3), torch.float32 if narrow else torch.float64)
        check_tensor("the residual's last norm", self.last_norm, shape[:-2], torch.float32)

    def row(self) -> tuple[Any, ...]:
        *stack, rows, rank = self.low_rank.shape
        return *map(address, self[:6]), stack[0] if stack else 1, rows, rank, self.negligible, self.growth_limit
