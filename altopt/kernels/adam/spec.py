"""The job of one tensor in an Adam update."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from altopt.kernels.moments.spec import Moments
from altopt.kernels.operands import address
from altopt.kernels.operation import Operation
from altopt.kernels.random import SEED_RECORD, Seed
from altopt.kernels.records import Record
from altopt.kernels.tensors import DTYPE_CODES, check_tensor
from altopt.kernels.update import MOVE_RECORD, Move

COEFFICIENTS_RECORD = Record("Coefficients", "double beta1 beta2 eps correction")
ADAM_RECORD = Record(
    "AdamRecord",
    "pointer grad target m v m_absmax v_absmax grad_scale skipped; int size grad_dtype target_dtype moves_weight; "
    f"{SEED_RECORD.member('seed')}; {COEFFICIENTS_RECORD.member('adam')}; {MOVE_RECORD.member('move')}",
)
adam_update = Operation("adam", "adam_update", ADAM_RECORD, flags_per_job=1)


class Coefficients(NamedTuple):
    """The direction is `correction · M / (√V + eps)`."""

    beta1: float
    beta2: float
    eps: float
    correction: float


class AdamJob(NamedTuple):
    """Advance `moments` by `grad`. All tensors are contiguous and of one shape."""

    grad: Tensor
    target: Tensor
    """With `move` it is the weight. Without, it is fp32, receives the direction, and may be `grad` itself."""
    moments: Moments
    coefficients: Coefficients
    seed: Seed
    move: Move | None = None
    grad_scale: Tensor | None = None
    """An fp32 scalar on the device that multiplies the gradient."""

    def check(self) -> None:
        shape = self.target.shape
        check_tensor("the target", self.target, shape, None if self.move else torch.float32)
        check_tensor("the gradient", self.grad, shape, None if self.move else torch.float32)
        self.moments.check(shape)
        if self.grad_scale is not None:
            check_tensor("the gradient's scale", self.grad_scale, (), torch.float32)

    def part(self, elements: slice, lead: int = 0) -> "AdamJob":
        grad, target = self.grad.view(-1)[elements], self.target.view(-1)[elements]
        moments, seed = self.moments.part(elements, lead), self.seed.skipping(elements.start)
        return self._replace(grad=grad, target=target, moments=moments, seed=seed)

    def row(self, skipped: int) -> tuple[Any, ...]:
        """`skipped` is the address of the job's flag."""
        pointers = map(address, (self.grad, self.target, *self.moments, self.grad_scale))
        kind = DTYPE_CODES[self.grad.dtype], DTYPE_CODES[self.target.dtype], self.move is not None
        return *pointers, skipped, self.target.numel(), *kind, *self.seed, *self.coefficients, *(self.move or (0, 0, 0))
