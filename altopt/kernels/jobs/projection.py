"""The jobs of one weight in a GaLore step.

A weight or gradient is a matrix or a stack of them, with any strides. With `left` it is read transposed, so that both
sides are one case: `rows × columns` times a `columns × rank` basis gives `rows × rank`. All other tensors are
contiguous and fp32, and have the stack's dimension exactly when the weight has.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from altopt.kernels.jobs.adam import ADAM_RECORD, AdamJob
from altopt.kernels.jobs.records import ORIGIN, WEIGHT_RULE, RecordFormat, strided
from altopt.kernels.jobs.rules import Origin, WeightRule
from altopt.kernels.jobs.tensors import DTYPE_CODES, address, check_tensor, has_overlap

# The structs are in csrc/common/records.h.
PROJECT_RECORD = RecordFormat(f"{strided('grad')} *basis *low_rank *row_squares stack rows columns rank")
PROJECT_ADAM_RECORD = PROJECT_RECORD + ADAM_RECORD
PROJECT_BACK_RECORD = RecordFormat(
    f"{strided('weight')} {strided('grad')} *basis *direction *row_scale stack rows columns rank left "
    f"{ORIGIN} {WEIGHT_RULE}"
)


class ProjectionShape(NamedTuple):
    stack: int
    rows: int
    columns: int
    rank: int


def projection_shape(matrix: Tensor, basis: Tensor, left: bool) -> ProjectionShape:
    *stack, height, width = matrix.shape
    rows, columns = (width, height) if left else (height, width)
    return ProjectionShape(stack[0] if stack else 1, rows, columns, basis.shape[-1])


class ProjectJob(NamedTuple):
    """`low_rank ← grad · basis`."""

    grad: Tensor
    left: bool
    basis: Tensor
    low_rank: Tensor
    row_squares: Tensor | None = None
    """Receives the squared norm of each row of the gradient."""

    def check(self, device: torch.device) -> None:
        _check_projection("the gradient", self.grad, self.left, self.basis, self.low_rank, self.row_squares, device)

    def record(self) -> bytes:
        return PROJECT_RECORD.pack(
            *_matrices(self.grad, self.left),
            self.basis.data_ptr(),
            self.low_rank.data_ptr(),
            address(self.row_squares),
            *projection_shape(self.grad, self.basis, self.left),
        )


class ProjectAdamJob(NamedTuple):
    """A projection, then the Adam update that turns its result into the direction, in place."""

    project: ProjectJob
    adam: AdamJob

    def check(self, device: torch.device) -> None:
        self.project.check(device)
        self.adam.check(device)
        if not (self.adam.grad is self.adam.target is self.project.low_rank) or self.adam.move:
            raise ValueError("a fused Adam update must work in place on the projection's result")
        if self.project.row_squares is not None or self.adam.grad_scale is not None:
            raise ValueError("a fused update takes neither row_squares nor grad_scale")

    def record(self, skipped: int) -> bytes:
        return self.project.record() + self.adam.record(skipped)


class ProjectBackJob(NamedTuple):
    """Move `weight` along `direction · basisᵀ + diag(row_scale) · grad`."""

    weight: Tensor
    left: bool
    basis: Tensor
    direction: Tensor
    move: WeightRule
    origin: Origin
    grad: Tensor | None = None
    row_scale: Tensor | None = None
    """Comes with `grad`. A row whose scale is zero adds nothing, even if it is not finite."""

    def check(self, device: torch.device) -> None:
        _check_projection("the weight", self.weight, self.left, self.basis, self.direction, self.row_scale, device)
        if has_overlap(self.weight):
            raise ValueError("elements of the weight share memory")
        if (self.grad is None) != (self.row_scale is None):
            raise ValueError("grad and row_scale come together")
        if self.grad is not None:
            check_tensor("the gradient", self.grad, device, self.weight.shape, contiguous=False)

    def record(self) -> bytes:
        return PROJECT_BACK_RECORD.pack(
            *_matrices(self.weight, self.left),
            *((0,) * 5 if self.grad is None else _matrices(self.grad, self.left)),
            self.basis.data_ptr(),
            self.direction.data_ptr(),
            address(self.row_scale),
            *projection_shape(self.weight, self.basis, self.left),
            self.left,
            *self.origin,
            *self.move,
        )


def _matrices(matrix: Tensor, left: bool) -> tuple[int, ...]:
    *stack, down, across = matrix.stride()
    strides = (across, down) if left else (down, across)
    return matrix.data_ptr(), DTYPE_CODES[matrix.dtype], stack[0] if stack else 0, *strides


def _check_projection(
    name: str, matrix: Tensor, left: bool, basis: Tensor, low_rank: Tensor, by_row: Tensor | None, device: torch.device
) -> None:
    if matrix.ndim not in (2, 3) or basis.ndim != matrix.ndim or basis.shape[-1] < 1:
        raise ValueError(f"cannot project shape {tuple(matrix.shape)} with a basis of shape {tuple(basis.shape)}")
    check_tensor(name, matrix, device, matrix.shape, contiguous=False)
    stack = matrix.shape[:-2]
    _, rows, columns, rank = projection_shape(matrix, basis, left)
    check_tensor("the basis", basis, device, (*stack, columns, rank), torch.float32)
    check_tensor("the low-rank matrix", low_rank, device, (*stack, rows, rank), torch.float32)
    if by_row is not None:
        check_tensor("the per-row vector", by_row, device, (*stack, rows), torch.float32)
