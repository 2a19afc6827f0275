"""The job of one tensor in an Adam update."""

from typing import NamedTuple

import torch
from torch import Tensor

from altopt.kernels.jobs.records import ORIGIN, WEIGHT_RULE, RecordFormat
from altopt.kernels.jobs.rules import AdamRule, Origin, WeightRule
from altopt.kernels.jobs.tensors import DTYPE_CODES, address, check_tensor

BLOCK_SIZE = 256
ADAM_RECORD = RecordFormat(  # AdamRecord in csrc/common/records.h
    "*grad *target *m *v *m_absmax *v_absmax *grad_scale *skipped size grad_dtype target_dtype moves_weight "
    f"{ORIGIN} beta1. beta2. eps. correction. {WEIGHT_RULE}"
)
_NO_MOVE = WeightRule(0.0, 1.0, False)


def block_count(size: int) -> int:
    return -(-size // BLOCK_SIZE)


class Moments(NamedTuple):
    """Adam's moments: fp32 values, or uint8 codes with an absolute maximum for each row-major block."""

    m: Tensor
    v: Tensor
    m_absmax: Tensor | None = None
    v_absmax: Tensor | None = None

    def check(self, device: torch.device, shape: torch.Size) -> None:
        if (self.m_absmax is None) != (self.v_absmax is None):
            raise ValueError("one moment is 8-bit and the other is not")
        dtype = torch.float32 if self.m_absmax is None else torch.uint8
        check_tensor("the first moment", self.m, device, shape, dtype)
        check_tensor("the second moment", self.v, device, shape, dtype)
        if self.m_absmax is not None and self.v_absmax is not None:
            blocks = (block_count(shape.numel()),)
            check_tensor("the first moment's absmax", self.m_absmax, device, blocks, torch.float32)
            check_tensor("the second moment's absmax", self.v_absmax, device, blocks, torch.float32)


class AdamJob(NamedTuple):
    """Advance `moments` by `grad`. All tensors are contiguous and of one shape."""

    grad: Tensor
    target: Tensor
    """With `move`, the weight. Without, an fp32 tensor that receives the direction; it may be `grad` itself."""
    moments: Moments
    rule: AdamRule
    origin: Origin
    move: WeightRule | None = None
    grad_scale: Tensor | None = None
    """An fp32 scalar on the device that multiplies the gradient."""

    def check(self, device: torch.device) -> None:
        shape = self.target.shape
        check_tensor("the target", self.target, device, shape, None if self.move else torch.float32)
        if self.grad is not self.target:
            check_tensor("the gradient", self.grad, device, shape, None if self.move else torch.float32)
        self.moments.check(device, shape)
        if self.grad_scale is not None:
            check_tensor("the gradient's scale", self.grad_scale, device, (), torch.float32)

    def record(self, skipped: int) -> bytes:
        """`skipped` is the address of an int32, set to 1 if an entry of the gradient was not usable."""
        grad, target, moments = self.grad, self.target, self.moments
        return ADAM_RECORD.pack(
            grad.data_ptr(),
            target.data_ptr(),
            moments.m.data_ptr(),
            moments.v.data_ptr(),
            address(moments.m_absmax),
            address(moments.v_absmax),
            address(self.grad_scale),
            skipped,
            target.numel(),
            DTYPE_CODES[grad.dtype],
            DTYPE_CODES[target.dtype],
            self.move is not None,
            *self.origin,
            *self.rule,
            *(self.move or _NO_MOVE),
        )
