"""The back-projection, fused with the residual, decay and rounding.

A program owns a tile of the weight as it lies in memory, in lines. There the update is `down · acrossᵀ`, where the two
factors are the direction and the basis in one order or the other, so one launch serves both sides of projection.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from altopt.kernels.jobs.projection import ProjectBackJob
from altopt.kernels.jobs.tables import address
from altopt.kernels.triton.numerics import dot, widen
from altopt.kernels.triton.operands import (
    STRIDED,
    WIDE,
    add_packing,
    at_most,
    input_dtype,
    layout_of,
    pitch,
    read_length,
    read_matrix,
)
from altopt.kernels.triton.random import WEIGHT_ROUNDING, stream_key
from altopt.kernels.triton.records import Launches, locate, read_float, read_pointer
from altopt.kernels.triton.update import moved_weight

_RECORD = struct.Struct("=20q2d")
_WEIGHT, _GRAD = map(tl.constexpr, (0, 5))
_DOWN, _ACROSS, _ROW_SCALE, _LINES, _LENGTH, _RANK, _FLIPPED = map(tl.constexpr, range(10, 17))
_POSITION, _STEP, _OFFSET, _LR, _KEEP = map(tl.constexpr, range(17, 22))


class _Kind(NamedTuple):
    WEIGHT: torch.dtype
    GRAD: torch.dtype | None
    INPUT: torch.dtype
    ACCESS: int
    SCALES_LINES: bool
    STOCHASTIC: bool
    LINES: int
    LENGTH: int
    maxnreg: int | None
    RANK: int = 32
    num_warps: int = 8
    num_stages: int = 3


def project_back(jobs: Sequence[ProjectBackJob]) -> None:
    launches = Launches()
    factors = [(factor, input_dtype(job.weight)) for job in jobs for factor in (job.direction, job.basis)]
    packed, memory = add_packing(launches, factors)
    for job, direction, basis in zip(jobs, packed[::2], packed[1::2], strict=True):
        _add(launches, job, direction, basis)
    launches.run(memory.device)


def _add(launches: Launches, job: ProjectBackJob, direction: int, basis: int) -> None:
    flipped, access = layout_of(job.weight)
    if job.grad is not None:
        grad_flipped, grad_access = layout_of(job.grad)
        access = min(access, grad_access) if grad_flipped == flipped else STRIDED
    lines_are_rows = job.left == flipped
    *stack, height, width = job.weight.shape
    lines, length = (width, height) if flipped else (height, width)
    record = _RECORD.pack(
        *_matrices(job.weight, flipped),
        *_matrices(job.grad, flipped),
        *((direction, basis) if lines_are_rows else (basis, direction)),
        address(job.row_scale),
        lines,
        length,
        job.basis.shape[-1],
        flipped,
        *job.origin,
        job.move.lr,
        job.move.keep,
    )
    kind = _kind(job, access, lines_are_rows)
    programs = (stack[0] if stack else 1) * -(-lines // kind.LINES) * -(-length // kind.LENGTH)
    launches.add(_project_back_kernel, kind, record, programs)


def _matrices(matrix: Tensor | None, flipped: bool) -> tuple[int, ...]:
    if matrix is None:
        return (0,) * 5
    *stack, down, across = matrix.stride()
    return matrix.data_ptr(), 0, stack[0] if stack else 0, *((across, down) if flipped else (down, across))


def _kind(job: ProjectBackJob, access: int, lines_are_rows: bool) -> _Kind:
    dtype, grad = job.weight.dtype, None if job.grad is None else job.grad.dtype
    is_bfloat16 = dtype is torch.bfloat16
    # With 128 registers two programs share a multiprocessor, and one computes while the other waits for memory.
    largest = (128, 128, 128) if is_bfloat16 and grad is None else (128, 64, None)
    tile = largest if access == WIDE else (64, 64, None)
    stochastic = is_bfloat16 and bool(job.move.stochastic)
    return _Kind(dtype, grad, input_dtype(job.weight), access, grad is not None and lines_are_rows, stochastic, *tile)


@triton.jit
def _project_back_kernel(
    table: tl.tensor,
    WEIGHT: tl.constexpr,
    GRAD: tl.constexpr,
    INPUT: tl.constexpr,
    ACCESS: tl.constexpr,
    SCALES_LINES: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    LINES: tl.constexpr,
    LENGTH: tl.constexpr,
    RANK: tl.constexpr,
) -> None:
    record, program = locate(table)
    lines, length = tl.load(record + _LINES), read_length(record + _LENGTH, ACCESS)
    rank = pitch(tl.load(record + _RANK).to(tl.int32))
    # Programs count in 32 bits, where division is cheap.
    tiles_down, tiles_across = tl.cdiv(lines, LINES).to(tl.int32), tl.cdiv(length, LENGTH).to(tl.int32)
    band = program.to(tl.int32) // tiles_across
    matrix, first_line = (band // tiles_down).to(tl.int64), (band % tiles_down).to(tl.int64) * LINES
    first_place = (program.to(tl.int32) % tiles_across).to(tl.int64) * LENGTH
    line, place = tl.arange(0, LINES)[:, None], tl.arange(0, LENGTH)[None, :]
    line_inside, place_inside = line < at_most(lines - first_line, LINES), place < at_most(length - first_place, LENGTH)
    inside = line_inside & place_inside

    stacked_line, stacked_place = matrix * lines + first_line, matrix * length + first_place
    down = read_pointer(record + _DOWN, INPUT, True) + stacked_line * rank
    across = read_pointer(record + _ACROSS, INPUT, True) + stacked_place * rank
    update = tl.zeros((LINES, LENGTH), tl.float32)
    for first in range(0, rank, RANK):
        ranks = first + tl.arange(0, RANK)
        a = tl.load(down + (line * rank + ranks[None, :]), line_inside & (ranks[None, :] < rank), 0.0)
        b = tl.load(across + (place * rank + ranks[:, None]), place_inside & (ranks[:, None] < rank), 0.0)
        update = dot(a, b, update)

    weights, line_stride, place_stride = read_matrix(record + _WEIGHT, matrix, WEIGHT, False, ACCESS)
    weights += first_line * line_stride + first_place * place_stride
    weights += line * line_stride + place * place_stride
    weight = tl.load(weights, inside)
    if GRAD is not None:
        scales = read_pointer(record + _ROW_SCALE, tl.float32)
        if SCALES_LINES:
            scale = tl.load(scales + stacked_line + line, line_inside, 0.0)
        else:
            scale = tl.load(scales + stacked_place + place, place_inside, 0.0)
        grads, line_stride, place_stride = read_matrix(record + _GRAD, matrix, GRAD, False, ACCESS)
        grads += first_line * line_stride + first_place * place_stride
        grad = widen(tl.load(grads + (line * line_stride + place * place_stride), inside))
        update += tl.where(scale != 0, scale * grad, 0.0)

    # Random bits follow the weight's row-major index, however it lies in memory.
    flipped = tl.load(record + _FLIPPED) != 0
    line_step, place_step = tl.where(flipped, 1, length), tl.where(flipped, lines, 1)
    corner = tl.load(record + _OFFSET) + matrix * lines * length + first_line * line_step + first_place * place_step
    elements = (corner + line * line_step).to(tl.uint32) + (place * place_step).to(tl.uint32)
    key = stream_key(tl.load(record + _POSITION), tl.load(record + _STEP), WEIGHT_ROUNDING)
    lr, keep = read_float(record + _LR), read_float(record + _KEEP)
    tl.store(weights, moved_weight(widen(weight), update, lr, keep, key, elements, WEIGHT, STOCHASTIC), inside)
