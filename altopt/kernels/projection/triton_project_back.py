"""The back-projection, fused with the residual, decay and rounding.

A program owns a tile of the weight as it lies in memory, in lines. There the update is `down · acrossᵀ`, where the two
factors are the direction and the basis in one order or the other, so one launch serves both sides of projection.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from altopt.kernels.operands import address
from altopt.kernels.plan import Plan
from altopt.kernels.projection.spec import ProjectBackJob
from altopt.kernels.projection.triton_operands import (
    STRIDED,
    WIDE,
    Form,
    at_most,
    form_of,
    input_dtype,
    is_hopper,
    layout_of,
    packed,
    pitch,
    read_length,
    read_matrix,
    tile_offsets,
)
from altopt.kernels.random import SEED_RECORD
from altopt.kernels.records import Record
from altopt.kernels.triton.numerics import dot, widen
from altopt.kernels.triton.random import WEIGHT_ROUNDING, stream_key
from altopt.kernels.triton.records import Launches, fields, locate, read_float, read_pointer
from altopt.kernels.triton.update import moved_weight

_RECORD = Record(
    "ProjectBack",
    f"pointer weight grad down across row_scale; {SEED_RECORD.member('seed')}; double lr keep; "
    "int weight_stack_stride weight_line_stride weight_place_stride grad_stack_stride grad_line_stride "
    "grad_place_stride lines length rank flipped",
)
_WEIGHT, _GRAD, _DOWN, _ACROSS, _ROW_SCALE = fields(_RECORD, "weight grad down across row_scale")
_POSITION, _STEP, _OFFSET, _LR, _KEEP = fields(_RECORD, "seed.position seed.step seed.offset lr keep")
_WEIGHT_STRIDES, _GRAD_STRIDES = fields(_RECORD, "weight_stack_stride grad_stack_stride")
_LINES, _LENGTH, _RANK, _FLIPPED = fields(_RECORD, "lines length rank flipped")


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


def project_back(plan: Plan, jobs: Sequence[ProjectBackJob]) -> None:
    launches = Launches()
    factors = [
        [packed(plan, launches, factor, input_dtype(job.weight.dtype)) for factor in (job.direction, job.basis)]
        for job in jobs
    ]
    for job, (direction, basis) in zip(jobs, factors, strict=True):
        weight, left, _, _, move, seed, grad, row_scale = job
        forms = form_of(weight), None if grad is None else form_of(grad)
        kind, lines_are_rows, sizes, programs = _choose(
            *forms, left, job.basis.shape[-1], move.stochastic, is_hopper(plan.device)
        )
        down, across = (direction, basis) if lines_are_rows else (basis, direction)
        row = address(weight), address(grad), down, across, address(row_scale), *seed, move.lr, move.keep, *sizes
        launches.add(_project_back_kernel, kind, _RECORD, row, programs)
    launches.add_to(plan)


@functools.lru_cache(maxsize=1024)
def _choose(
    weight: Form, grad: Form | None, left: bool, rank: int, stochastic: bool, hopper: bool
) -> tuple[_Kind, bool, tuple[int, ...], int]:
    """The kernel, whether lines are the projection's rows, the record's strides and sizes, and the grid's size."""
    dtype, (*stack, height, width), _, _ = weight
    flipped, access = layout_of(weight)
    if grad:
        grad_flipped, grad_access = layout_of(grad)
        access = min(access, grad_access) if grad_flipped == flipped else STRIDED
    # With 128 registers two programs share a multiprocessor, and one computes while the other waits for memory.
    large = dtype is torch.bfloat16 and access == WIDE and not grad and hopper
    kind = _Kind(
        WEIGHT=dtype,
        GRAD=grad[0] if grad else None,
        INPUT=input_dtype(dtype),
        ACCESS=access,
        SCALES_LINES=grad is not None and left == flipped,
        STOCHASTIC=bool(stochastic) and dtype is not torch.float32,
        LINES=128 if access == WIDE else 64,
        LENGTH=128 if large else 64,
        maxnreg=128 if large else None,
    )
    lines, length = (width, height) if flipped else (height, width)
    fixed = *_strides(weight, flipped), *_strides(grad or weight, flipped), lines, length, rank, flipped
    return kind, left == flipped, fixed, math.prod(stack) * -(-lines // kind.LINES) * -(-length // kind.LENGTH)


def _strides(form: Form, flipped: bool) -> tuple[int, int, int]:
    *stack, down, across = form[2]
    return (sum(stack), across, down) if flipped else (sum(stack), down, across)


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

    weights, line_stride, place_stride = read_matrix(
        record + _WEIGHT, record + _WEIGHT_STRIDES, matrix, WEIGHT, False, ACCESS
    )
    weights += first_line * line_stride + first_place * place_stride
    weights += tile_offsets(line, place, line_stride, place_stride, ACCESS)
    weight = tl.load(weights, inside)
    if GRAD is not None:
        scales = read_pointer(record + _ROW_SCALE, tl.float32)
        if SCALES_LINES:
            scale = tl.load(scales + stacked_line + line, line_inside, 0.0)
        else:
            scale = tl.load(scales + stacked_place + place, place_inside, 0.0)
        grads, line_stride, place_stride = read_matrix(
            record + _GRAD, record + _GRAD_STRIDES, matrix, GRAD, False, ACCESS
        )
        grads += first_line * line_stride + first_place * place_stride
        grad = widen(tl.load(grads + tile_offsets(line, place, line_stride, place_stride, ACCESS), inside))
        update += tl.where(scale != 0, scale * grad, 0.0)

    # Random bits follow the weight's row-major index, however it lies in memory.
    flipped = tl.load(record + _FLIPPED) != 0
    line_step, place_step = tl.where(flipped, 1, length), tl.where(flipped, lines, 1)
    corner = tl.load(record + _OFFSET) + matrix * lines * length + first_line * line_step + first_place * place_step
    elements = (corner + line * line_step).to(tl.uint32) + (place * place_step).to(tl.uint32)
    key = stream_key(tl.load(record + _POSITION), tl.load(record + _STEP), WEIGHT_ROUNDING)
    lr, keep = read_float(record + _LR), read_float(record + _KEEP)
    tl.store(weights, moved_weight(widen(weight), update, lr, keep, key, elements, WEIGHT, STOCHASTIC), inside)
