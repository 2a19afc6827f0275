"""The projection of a gradient, and the Adam update fused with it. A program owns a range of rows."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from altopt.kernels.jobs.adam import BLOCK_SIZE
from altopt.kernels.jobs.projection import ProjectAdamJob, ProjectJob
from altopt.kernels.triton.adam import add_adam, is_aligned, update_span
from altopt.kernels.triton.numerics import dot, widen
from altopt.kernels.triton.operands import (
    WIDE,
    add_packing,
    at_most,
    input_dtype,
    layout_of,
    pitch,
    read_length,
    read_matrix,
)
from altopt.kernels.triton.records import Launches, locate, read_multiple, read_pointer

# The packed basis's address, then the words of ProjectAdamRecord in csrc/common/records.h.
_PACKED = struct.Struct("=q")
_BASIS, _GRAD, _LOW_RANK, _ROW_SQUARES, _ROWS, _COLUMNS, _RANK, _ADAM = map(tl.constexpr, (0, 1, 7, 8, 10, 11, 12, 13))


class _Kind(NamedTuple):
    GRAD: torch.dtype
    INPUT: torch.dtype
    TRANSPOSED: bool
    ACCESS: int
    ALIGNED: bool
    """Whether the rows of the result are whole aligned runs of 8."""
    SQUARES: bool
    FUSED: bool
    QUANTIZED: bool
    ROWS: int
    COLUMNS: int
    RANK: int
    num_warps: int = 8
    num_stages: int = 3


def project(jobs: Sequence[ProjectJob]) -> None:
    launches = Launches()
    bases, memory = add_packing(launches, [(job.basis, input_dtype(job.grad)) for job in jobs])
    for job, basis in zip(jobs, bases, strict=True):
        _add(launches, job, _kind(job), _PACKED.pack(basis) + job.record())
    launches.run(memory.device)


def project_adam(jobs: Sequence[ProjectAdamJob], skipped: Tensor) -> None:
    launches, unfused = Launches(), []
    bases, memory = add_packing(launches, [(job.project.basis, input_dtype(job.project.grad)) for job in jobs])
    for index, (job, basis) in enumerate(zip(jobs, bases, strict=True)):
        flag = skipped.data_ptr() + 4 * index
        if _can_fuse(job):
            kind = _kind(job.project, fused=True, quantized=job.adam.moments.m_absmax is not None)
            _add(launches, job.project, kind, _PACKED.pack(basis) + job.record(flag))
        else:
            _add(launches, job.project, _kind(job.project), _PACKED.pack(basis) + job.project.record())
            unfused.append((job.adam, flag))
    for adam, flag in unfused:
        add_adam(launches, adam, flag)
    launches.run(memory.device)


def _can_fuse(job: ProjectAdamJob) -> bool:
    """Whether each program's rows are whole blocks of moments, as 32 rows of a multiple of 8 are."""
    *stack, rows, rank = job.project.low_rank.shape
    return rank % 8 == 0 and (not stack or rows * rank % BLOCK_SIZE == 0) and is_aligned(job.adam)


def _kind(job: ProjectJob, *, fused: bool = False, quantized: bool = False) -> _Kind:
    flipped, access = layout_of(job.grad)
    dtype, rank = job.grad.dtype, job.basis.shape[-1]
    aligned = rank % 8 == 0 and job.low_rank.data_ptr() % 16 == 0
    # Narrow accesses, and the three products that make one in fp32, need more registers for each element.
    columns = 64 if dtype is torch.bfloat16 and access == WIDE else 32 if access == WIDE else 16
    tile = (128, columns, 32 if rank <= 32 else 64 if rank <= 64 or not aligned else 128)
    squares = job.row_squares is not None
    return _Kind(dtype, input_dtype(job.grad), flipped != job.left, access, aligned, squares, fused, quantized, *tile)


def _add(launches: Launches, job: ProjectJob, kind: _Kind, record: bytes) -> None:
    *stack, rows, _ = job.low_rank.shape
    launches.add(_project_kernel, kind, record, (stack[0] if stack else 1) * -(-rows // kind.ROWS))


@triton.jit
def _project_kernel(
    table: tl.tensor,
    GRAD: tl.constexpr,
    INPUT: tl.constexpr,
    TRANSPOSED: tl.constexpr,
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
    rows = read_length(record + _ROWS, ACCESS) if TRANSPOSED else tl.load(record + _ROWS)
    columns = tl.load(record + _COLUMNS) if TRANSPOSED else read_length(record + _COLUMNS, ACCESS)
    rank = read_multiple(record + _RANK, 8 if ALIGNED else 1).to(tl.int32)
    basis_pitch = pitch(rank)
    row_tiles = tl.cdiv(rows, ROWS)
    matrix, first_row = program // row_tiles, program % row_tiles * ROWS
    own_rows = at_most(rows - first_row, ROWS)
    stacked_row = matrix * rows + first_row

    grad, row_stride, column_stride = read_matrix(record + _GRAD, matrix, GRAD, TRANSPOSED, ACCESS)
    basis = read_pointer(record + _BASIS, INPUT, True) + matrix * columns * basis_pitch
    low_rank = read_pointer(record + _LOW_RANK, tl.float32, ALIGNED) + stacked_row * rank
    row, column = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    row_inside = row[:, None] < own_rows

    for first_rank in range(0, rank, RANK):
        ranks = first_rank + tl.arange(0, RANK)[None, :]
        total = tl.zeros((ROWS, RANK), tl.float32)
        squares = tl.zeros((ROWS,), tl.float32)
        for tile in range(tl.cdiv(columns, COLUMNS).to(tl.int32)):
            first = tl.cast(tile, tl.int64) * COLUMNS
            column_inside = column < at_most(columns - first, COLUMNS)
            grads = grad + (first_row * row_stride + first * column_stride)
            grads += row[:, None] * row_stride + column[None, :] * column_stride
            values = tl.load(grads, row_inside & column_inside[None, :], 0.0)
            bases = basis + first * basis_pitch + (column[:, None] * basis_pitch + ranks)
            total = dot(values, tl.load(bases, column_inside[:, None] & (ranks < basis_pitch), 0.0), total)
            if SQUARES:
                wide = widen(values)
                squares += tl.sum(wide * wide, axis=1)
        tl.store(low_rank + (row[:, None] * rank + ranks), total, row_inside & (ranks < rank))
        if SQUARES:
            tl.store(read_pointer(record + _ROW_SQUARES, tl.float32) + stacked_row + row, squares, row < own_rows)

    if FUSED:
        # Reading the result back from the cache regroups it into blocks of moments, whatever the rank.
        tl.debug_barrier()
        start, count = stacked_row * rank, own_rows * rank
        update_span(record + _ADAM, start, count, tl.float32, tl.float32, False, False, QUANTIZED, True, 8)
