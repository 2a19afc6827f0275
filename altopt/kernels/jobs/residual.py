"""The job of one weight in GaLore's residual, oriented as in `projection.py`."""

from typing import NamedTuple

import torch
from torch import Tensor

from altopt.kernels.jobs.records import RecordFormat
from altopt.kernels.jobs.tensors import check_tensor
from altopt.kernels.precision import widest_float

RESIDUAL_RECORD = RecordFormat(  # ResidualRecord in csrc/common/records.h
    "*low_rank *direction *row_squares *row_scale *sums *last_norm stack rows rank negligible. growth_limit."
)
NORM_EPS = 1e-8
GROWTH_LIMIT = 1.01
NO_LIMIT = 0.0


def negligible_share(grad_dtype: torch.dtype) -> float:
    """Below this share of the gradient's norm, a residual may be nothing but rounding."""
    return 3e-2 if grad_dtype is torch.bfloat16 else 1e-3


class ResidualJob(NamedTuple):
    """Two operations share it, so that shards can add up `sums` between them."""

    low_rank: Tensor
    direction: Tensor
    row_squares: Tensor
    row_scale: Tensor
    sums: Tensor
    """In the widest float, three a matrix: the squared norms of the residual's update, the residual, and the gradient.

    The last is infinite if a row was left out, so that such a step is not remembered.
    """
    last_norm: Tensor
    """One for each matrix: the limited norm of the last residual update, or 0 before the first."""
    negligible: float = negligible_share(torch.float32)
    growth_limit: float = GROWTH_LIMIT

    def check(self, device: torch.device) -> None:
        shape = self.low_rank.shape
        if len(shape) not in (2, 3):
            raise ValueError(f"the low-rank gradient has shape {tuple(shape)}, not that of a matrix or a stack")
        check_tensor("the low-rank gradient", self.low_rank, device, shape, torch.float32)
        check_tensor("the direction", self.direction, device, shape, torch.float32)
        check_tensor("row_squares", self.row_squares, device, shape[:-1], torch.float32)
        check_tensor("row_scale", self.row_scale, device, shape[:-1], torch.float32)
        check_tensor("sums", self.sums, device, (*shape[:-2], 3), widest_float(device))
        check_tensor("the residual's last norm", self.last_norm, device, shape[:-2], torch.float32)

    def record(self) -> bytes:
        *stack, rows, rank = self.low_rank.shape
        addresses = (tensor.data_ptr() for tensor in self[:6])
        return RESIDUAL_RECORD.pack(
            *addresses, stack[0] if stack else 1, rows, rank, self.negligible, self.growth_limit
        )
