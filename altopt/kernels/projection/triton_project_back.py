"""The back-projection, fused with the residual, decay and rounding.

A program owns a tile of the weight as it lies in memory, in lines. There the update is `down · acrossᵀ`, where the two
factors are the direction and the basis in one order or the other, so one launch serves both sides of projection.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from altopt.kernels.operands import address
from altopt.kernels.plan import Plan
from altopt.kernels.projection import triton_operands as operands
from altopt.kernels.projection.spec import MATRICES_RECORD, ProjectBackJob, matrix_fields
from altopt.kernels.projection.triton_operands import at_most, pitch, read_length, read_matrix, tile_offsets
from altopt.kernels.random import SEED_RECORD
from altopt.kernels.records import Record
from altopt.kernels.triton.numerics import dot, widen
from altopt.kernels.triton.random import WEIGHT_ROUNDING, stream_key
from altopt.kernels.triton.records import Launches, fields, locate, read_float, read_pointer
from altopt.kernels.triton.update import moved_weight

_RECORD = Record(
    "ProjectBack",
    f"{MATRICES_RECORD.member('weight')}; {MATRICES_RECORD.member('grad')}; pointer down across row_scale; "
    f"{SEED_RECORD.member('seed')}; double lr keep; int lines length rank flipped",
)
_WEIGHT, _GRAD, _DOWN, _ACROSS, _ROW_SCALE = fields(_RECORD, "weight.data grad.data down across row_scale")
_POSITION, _STEP, _OFFSET, _LR, _KEEP = fields(_RECORD, "seed.position seed.step seed.offset lr keep")
_LINES, _LENGTH, _RANK, _FLIPPED = fields(_RECORD, "lines length rank flipped")


def project_back(plan: Plan, jobs: Sequence[ProjectBackJob]) -> None:
    launches = Launches()
    directions = [operands.packed(plan, launches, job.direction, job.weight) for job in jobs]
    bases = [operands.packed(plan, launches, job.basis, job.weight) for job in jobs]
    for job, direction, basis in zip(jobs, directions, bases, strict=True):
        _add(plan, launches, job, direction, basis)
    launches.add_to(plan)


def _add(plan: Plan, launches: Launches, job: ProjectBackJob, direction: int, basis: int) -> None:
    """`direction` and `basis` are the addresses of the packed factors."""
    weight, left, _, _, move, seed, grad, row_scale = job
    (*stack, height, width), (flipped, access) = weight.shape, operands.layout_of(weight)
    if grad is not None:
        grad_flipped, grad_access = operands.layout_of(grad)
        access = min(access, grad_access) if grad_flipped == flipped else operands.STRIDED
    wide = access == operands.WIDE
    # With 128 registers two programs share a multiprocessor, and one computes while the other waits for memory.
    large = weight.dtype is torch.bfloat16 and wide and grad is None and operands.is_hopper(plan.device)
    tile_lines, tile_length = 128 if wide else 64, 128 if large else 64
    lines, length = (width, height) if flipped else (height, width)
    down, across = (direction, basis) if left == flipped else (basis, direction)
    tensors = *matrix_fields(weight, flipped), *matrix_fields(grad, flipped), down, across, address(row_scale)
    launches.add(
        _project_back_kernel,
        _RECORD,
        (*tensors, *seed, move.lr, move.keep, lines, length, job.basis.shape[-1], flipped),
        math.prod(stack) * -(-lines // tile_lines) * -(-length // tile_length),
        WEIGHT=weight.dtype,
        GRAD=None if grad is None else grad.dtype,
        INPUT=operands.input_dtype(weight.dtype),
        ACCESS=access,
        SCALES_LINES=grad is not None and left == flipped,
        STOCHASTIC=move.is_stochastic_for(weight),
        LINES=tile_lines,
        LENGTH=tile_length,
        RANK=32,
        maxnreg=128 if large else None,
        num_warps=8,
        num_stages=3,
    )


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
    weights += tile_offsets(line, place, line_stride, place_stride, ACCESS)
    weight = tl.load(weights, inside)
    if GRAD is not None:
        scales = read_pointer(record + _ROW_SCALE, tl.float32)
        if SCALES_LINES:
            scale = tl.load(scales + stacked_line + line, line_inside, 0.0)
        else:
            scale = tl.load(scales + stacked_place + place, place_inside, 0.0)
        grads, line_stride, place_stride = read_matrix(record + _GRAD, matrix, GRAD, False, ACCESS)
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
