"""The jobs of one weight in a GaLore step.

A weight or gradient is a matrix or a stack of them, with any strides. With `left` it is read transposed, so that both
sides are one case: `rows × columns` times a `columns × rank` basis gives `rows × rank`. All other tensors are
contiguous and fp32, and have the stack's dimension exactly when the weight has.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from altopt.kernels.adam.spec import AdamJob
from altopt.kernels.operands import address
from altopt.kernels.operation import Operation
from altopt.kernels.random import SEED_RECORD, Seed
from altopt.kernels.records import Record
from altopt.kernels.tensors import DTYPE_CODES, check_tensor, has_overlap
from altopt.kernels.update import MOVE_RECORD, Move

MATRICES_RECORD = Record("Matrices", "pointer data; int dtype stack_stride row_stride column_stride")
_SHAPE = "int shape.stack shape.rows shape.columns shape.rank"
PROJECT_RECORD = Record(
    "ProjectRecord", f"{MATRICES_RECORD.member('grad')}; pointer basis low_rank row_squares; {_SHAPE}"
)
PROJECT_BACK_RECORD = Record(
    "ProjectBackRecord",
    f"{MATRICES_RECORD.member('weight')}; {MATRICES_RECORD.member('grad')}; pointer basis direction row_scale; "
    f"{_SHAPE} left; {SEED_RECORD.member('seed')}; {MOVE_RECORD.member('move')}",
)
project = Operation("projection", "project", PROJECT_RECORD)
project_adam = Operation("projection", "project_adam", flags_per_job=1)
project_back = Operation("projection", "project_back", PROJECT_BACK_RECORD)


def projection_shape(matrix: Tensor, basis: Tensor, left: bool) -> tuple[int, int, int, int]:
    """The stack's length, the rows, the columns and the rank."""
    *stack, height, width = matrix.shape
    rows, columns = (width, height) if left else (height, width)
    return stack[0] if stack else 1, rows, columns, basis.shape[-1]


class ProjectJob(NamedTuple):
    """`low_rank ← grad · basis`."""

    grad: Tensor
    left: bool
    basis: Tensor
    low_rank: Tensor
    row_squares: Tensor | None = None
    """It receives the squared norm of each row of the gradient."""

    def check(self) -> None:
        _check_projection("the gradient", self.grad, self.left, self.basis, self.low_rank, self.row_squares)

    def row(self) -> tuple[Any, ...]:
        shape = projection_shape(self.grad, self.basis, self.left)
        return *matrix_fields(self.grad, self.left), *map(address, self[2:]), *shape


class ProjectAdamJob(NamedTuple):
    """A projection, then the Adam update that turns its result into the direction, in place."""

    project: ProjectJob
    adam: AdamJob

    def check(self) -> None:
        self.project.check()
        self.adam.check()
        if not (self.adam.grad is self.adam.target is self.project.low_rank) or self.adam.move:
            raise ValueError("a fused Adam update must work in place on the projection's result")
        if self.project.row_squares is not None or self.adam.grad_scale is not None:
            raise ValueError("a fused update takes neither row_squares nor grad_scale")


class ProjectBackJob(NamedTuple):
    """Move `weight` along `direction · basisᵀ + diag(row_scale) · grad`."""

    weight: Tensor
    left: bool
    basis: Tensor
    direction: Tensor
    move: Move
    seed: Seed
    grad: Tensor | None = None
    row_scale: Tensor | None = None
    """It comes with `grad`. A row whose scale is zero adds nothing, even if it is not finite."""

    def check(self) -> None:
        _check_projection("the weight", self.weight, self.left, self.basis, self.direction, self.row_scale)
        if has_overlap(self.weight):
            raise ValueError("elements of the weight share memory")
        if (self.grad is None) != (self.row_scale is None):
            raise ValueError("grad and row_scale come together")
        if self.grad is not None:
            check_tensor("the gradient", self.grad, self.weight.shape, contiguous=False)

    def row(self) -> tuple[Any, ...]:
        matrices = *matrix_fields(self.weight, self.left), *matrix_fields(self.grad, self.left)
        factors = map(address, (self.basis, self.direction, self.row_scale))
        shape = projection_shape(self.weight, self.basis, self.left)
        return *matrices, *factors, *shape, self.left, *self.seed, *self.move


def matrix_fields(matrix: Tensor | None, transposed: bool = False) -> tuple[int, ...]:
    if matrix is None:
        return (0,) * len(MATRICES_RECORD)
    *stack, down, across = matrix.stride()
    strides = (across, down) if transposed else (down, across)
    return address(matrix), DTYPE_CODES[matrix.dtype], stack[0] if stack else 0, *strides


def _check_projection(
    name: str, matrix: Tensor, left: bool, basis: Tensor, low_rank: Tensor, by_row: Tensor | None
) -> None:
    if matrix.ndim not in (2, 3) or basis.ndim != matrix.ndim or basis.shape[-1] < 1:
        raise ValueError(f"cannot project shape {tuple(matrix.shape)} with a basis of shape {tuple(basis.shape)}")
    check_tensor(name, matrix, matrix.shape, contiguous=False)
    stack = matrix.shape[:-2]
    _, rows, columns, rank = projection_shape(matrix, basis, left)
    check_tensor("the basis", basis, (*stack, columns, rank), torch.float32)
    check_tensor("the low-rank matrix", low_rank, (*stack, rows, rank), torch.float32)
    if by_row is not None:
        check_tensor("the per-row vector", by_row, (*stack, rows), torch.float32)
