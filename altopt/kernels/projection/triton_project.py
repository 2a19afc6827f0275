"""The projection of a gradient, and the Adam update fused with it. A program owns a tile of the result."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from altopt.kernels.adam.spec import ADAM_RECORD
from altopt.kernels.adam.triton import add_adam, is_aligned, update_span
from altopt.kernels.codec import BLOCK_SIZE
from altopt.kernels.operands import address
from altopt.kernels.plan import Plan
from altopt.kernels.projection import triton_operands as operands
from altopt.kernels.projection.spec import PROJECT_RECORD, ProjectAdamJob, ProjectJob
from altopt.kernels.projection.triton_operands import at_most, pitch, read_length, read_matrix, tile_offsets
from altopt.kernels.records import Record
from altopt.kernels.triton.numerics import dot, finished, widen
from altopt.kernels.triton.records import Launches, fields, locate, read_multiple, read_pointer

_DECLARATION = f"pointer packed_basis; int lines_are_columns; {PROJECT_RECORD.member('job')}"
_RECORD = Record("Project", _DECLARATION)
_FUSED_RECORD = Record("ProjectAdam", f"{_DECLARATION}; {ADAM_RECORD.member('adam')}")
_BASIS, _TRANSPOSED, _LOW_RANK = fields(_RECORD, "packed_basis lines_are_columns job.low_rank")
_GRAD, _ROW_SQUARES = fields(_RECORD, "job.grad.data job.row_squares")
_ROWS, _COLUMNS, _RANK = fields(_RECORD, "job.shape.rows job.shape.columns job.shape.rank")
_ADAM = tl.constexpr(len(_RECORD))
_LARGEST_TILE_RANK = 128


def project(plan: Plan, jobs: Sequence[ProjectJob]) -> None:
    launches = Launches()
    bases = [operands.packed(plan, launches, job.basis, job.grad) for job in jobs]
    for job, basis in zip(jobs, bases, strict=True):
        _add(plan, launches, job, basis)
    launches.add_to(plan)


def project_adam(plan: Plan, jobs: Sequence[ProjectAdamJob], skipped: Tensor) -> None:
    launches, unfused = Launches(), []
    bases = [operands.packed(plan, launches, job.project.basis, job.project.grad) for job in jobs]
    for index, (job, basis) in enumerate(zip(jobs, bases, strict=True)):
        flag = address(skipped) + 4 * index
        if _can_fuse(job):
            _add(plan, launches, job.project, basis, job.adam.row(flag), job.adam.moments.m_absmax is not None)
        else:
            _add(plan, launches, job.project, basis)
            unfused.append((job.adam, flag))
    for adam, flag in unfused:
        add_adam(launches, adam, flag)
    launches.add_to(plan)


def _can_fuse(job: ProjectAdamJob) -> bool:
    """Whether each program's tile is whole rows and whole blocks of moments, as 32 rows of a multiple of 8 are."""
    *stack, rows, rank = job.project.low_rank.shape
    whole_blocks = rank % 8 == 0 and rank <= _LARGEST_TILE_RANK and (not stack or rows * rank % BLOCK_SIZE == 0)
    return whole_blocks and is_aligned(job.adam)


def _add(
    plan: Plan, launches: Launches, job: ProjectJob, basis: int, adam: tuple[Any, ...] = (), quantized: bool = False
) -> None:
    """`adam` is the row of a fused update."""
    (flipped, access), (*stack, rows, rank) = operands.layout_of(job.grad), job.low_rank.shape
    # Narrow accesses, and the three products that make one in fp32, need more registers for each element.
    fast = job.grad.dtype is torch.bfloat16 and access == operands.WIDE
    tile_rows, tile_rank = 128 if fast else 64, 32 if rank <= 32 else 64 if rank <= 64 else _LARGEST_TILE_RANK
    launches.add(
        _project_kernel,
        _FUSED_RECORD if adam else _RECORD,
        (basis, flipped != job.left, *job.row(), *adam),
        math.prod(stack) * -(-rows // tile_rows) * -(-rank // tile_rank),
        GRAD=job.grad.dtype,
        INPUT=operands.input_dtype(job.grad.dtype),
        ACCESS=access,
        ALIGNED=address(job.low_rank) % 16 == 0 and rank % 8 == 0,  # The result's rows are whole aligned runs of 8.
        SQUARES=job.row_squares is not None,
        FUSED=bool(adam),
        QUANTIZED=quantized,
        ROWS=tile_rows,
        COLUMNS=64 if fast else 32,
        RANK=tile_rank,
        # With 128 registers two programs share a multiprocessor, and one loads while the other updates its moments.
        maxnreg=128 if fast and adam and operands.is_hopper(plan.device) else None,
        num_warps=8,
        num_stages=3,
    )


@triton.jit
def _project_kernel(
    table: tl.tensor,
    GRAD: tl.constexpr,
    INPUT: tl.constexpr,
    ACCESS: tl.constexpr,
    ALIGNED: tl.constexpr,
    SQUARES: tl.constexpr,
    FUSED: tl.constexpr,
    QUANTIZED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANK: tl.constexpr,
) -> None:
    record, program = locate(table)
    rows, rank = tl.load(record + _ROWS), read_multiple(record + _RANK, 8 if ALIGNED else 1).to(tl.int32)
    # Neighbouring programs read the same rows, and so share them in the cache.
    row_tiles, rank_tiles = tl.cdiv(rows, ROWS).to(tl.int32), tl.cdiv(rank, RANK)
    band, first_rank = program.to(tl.int32) // rank_tiles, program.to(tl.int32) % rank_tiles * RANK
    matrix, first_row = (band // row_tiles).to(tl.int64), (band % row_tiles).to(tl.int64) * ROWS
    row, ranks = tl.arange(0, ROWS), first_rank + tl.arange(0, RANK)[None, :]

    # One kernel holds both loops: apart, neither side of projection might fill the GPU.
    if tl.load(record + _TRANSPOSED) != 0:
        total, squares = _multiply(record, matrix, first_row, ranks, GRAD, INPUT, True, ACCESS, SQUARES, ROWS, COLUMNS)
    else:
        total, squares = _multiply(record, matrix, first_row, ranks, GRAD, INPUT, False, ACCESS, SQUARES, ROWS, COLUMNS)

    own_rows, stacked_row = at_most(rows - first_row, ROWS), matrix * rows + first_row
    low_rank = read_pointer(record + _LOW_RANK, tl.float32, ALIGNED) + stacked_row * rank
    tl.store(low_rank + (row[:, None] * rank + ranks), total, (row[:, None] < own_rows) & (ranks < rank))
    if SQUARES:
        row_squares = read_pointer(record + _ROW_SQUARES, tl.float32) + stacked_row
        tl.store(row_squares + row, squares, row < tl.where(first_rank == 0, own_rows, 0))
    if FUSED:
        # Reading the result back from the cache regroups it into blocks of moments, whatever the rank.
        tl.debug_barrier()
        start, count = stacked_row * rank, own_rows * rank
        update_span(record + _ADAM, start, count, tl.float32, tl.float32, False, False, QUANTIZED, True, 8)


@triton.jit
def _multiply(
    record: tl.tensor,
    matrix: tl.tensor,
    first_row: tl.tensor,
    ranks: tl.tensor,
    GRAD: tl.constexpr,
    INPUT: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ACCESS: tl.constexpr,
    SQUARES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile of the product and, with `SQUARES`, the squared norms of its rows of the gradient."""
    rows = read_length(record + _ROWS, ACCESS) if TRANSPOSED else tl.load(record + _ROWS)
    columns = tl.load(record + _COLUMNS) if TRANSPOSED else read_length(record + _COLUMNS, ACCESS)
    grad, row_stride, column_stride = read_matrix(record + _GRAD, matrix, GRAD, TRANSPOSED, ACCESS)
    grad += first_row * row_stride
    basis_pitch = pitch(tl.load(record + _RANK).to(tl.int32))
    basis = read_pointer(record + _BASIS, INPUT, True) + matrix * columns * basis_pitch
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)
    offsets = tile_offsets(row, column[None, :], row_stride, column_stride, ACCESS)
    row_inside = row < at_most(rows - first_row, ROWS)

    total = tl.zeros((ROWS, ranks.shape[1]), tl.float32)
    squares = tl.zeros((ROWS,), tl.float32)
    # If the loop could be skipped, ptxas would wait for each tensor-core instruction before it issues the next.
    for _ in range(tl.maximum(tl.cdiv(columns, COLUMNS).to(tl.int32), 1)):
        column_inside = column < at_most(columns, COLUMNS)
        values = tl.load(grad + offsets, row_inside & column_inside[None, :], 0.0)
        bases = basis + (column[:, None] * basis_pitch + ranks)
        total = dot(values, tl.load(bases, column_inside[:, None] & (ranks < basis_pitch), 0.0), total)
        grad += COLUMNS * column_stride
        basis += COLUMNS * basis_pitch
        columns -= COLUMNS
        if SQUARES:
            # Triton gives a tile that also feeds a sum one buffer too few for a product that is still running, and
            # would copy the next tile over it (triton-lang/triton, issue 6691).
            total = finished(total)
            wide = widen(values)
            squares += tl.sum(wide * wide, axis=1)
    return total, squares
