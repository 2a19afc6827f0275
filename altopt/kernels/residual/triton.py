"""GaLore's residual. Each operation is a launch over ranges of rows, then one over matrices: no sum needs atomics."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from altopt.kernels.operands import address
from altopt.kernels.plan import Plan
from altopt.kernels.records import Record
from altopt.kernels.residual.spec import NORM_EPS, RESIDUAL_RECORD, ResidualJob
from altopt.kernels.triton.numerics import is_finite, square_root
from altopt.kernels.triton.records import Launches, fields, locate, read_double, read_float, read_pointer

_ROWS = 16
_TILE_ROWS, _TILE_RANK = tl.constexpr(_ROWS), tl.constexpr(64)
_NORM_EPS = tl.constexpr(NORM_EPS)

_RECORD = Record("Residual", f"{RESIDUAL_RECORD.member('job')}; pointer partials")
_LOW_RANK, _DIRECTION, _ROW_SQUARES, _ROW_SCALE = fields(RESIDUAL_RECORD, "low_rank direction row_squares row_scale")
_SUMS, _LAST_NORM, _ROW_COUNT, _RANK_COUNT = fields(RESIDUAL_RECORD, "sums last_norm rows rank")
_NEGLIGIBLE, _GROWTH_LIMIT, _PARTIALS = fields(_RECORD, "job.negligible job.growth_limit partials")


def measure_residual(plan: Plan, jobs: Sequence[ResidualJob]) -> None:
    launches = Launches()
    for job in jobs:
        row = *job.row(), address(plan.scratch((_ranges(job), 3), torch.float64))
        launches.add(_measure_kernel, _RECORD, row, _ranges(job), num_warps=4)
        launches.add(_sum_kernel, _RECORD, row, job.last_norm.numel(), num_warps=4)
    launches.add_to(plan)


def fold_residual(plan: Plan, jobs: Sequence[ResidualJob]) -> None:
    launches = Launches()
    for job in jobs:
        launches.add(_fold_kernel, RESIDUAL_RECORD, job.row(), _ranges(job), num_warps=4)
        launches.add(_remember_kernel, RESIDUAL_RECORD, job.row(), job.last_norm.numel(), num_warps=1)
    launches.add_to(plan)


def _ranges(job: ResidualJob) -> int:
    return job.last_norm.numel() * -(-job.low_rank.shape[-2] // _ROWS)


@triton.jit
def _own_rows(record: tl.tensor, program: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's matrix, its rows counted through the stack, and which of them exist."""
    rows = tl.load(record + _ROW_COUNT)
    ranges = tl.cdiv(rows, _TILE_ROWS)
    matrix = program // ranges
    row = program % ranges * _TILE_ROWS + tl.arange(0, _TILE_ROWS)
    return matrix, matrix * rows + row, row < rows


@triton.jit
def _measure_kernel(table: tl.tensor) -> None:
    record, program = locate(table)
    _, row, exists = _own_rows(record, program)
    rank = tl.load(record + _RANK_COUNT).to(tl.int32)
    low_ranks = read_pointer(record + _LOW_RANK, tl.float32) + row[:, None] * rank
    directions = read_pointer(record + _DIRECTION, tl.float32) + row[:, None] * rank
    inside_terms = tl.zeros((_TILE_ROWS, _TILE_RANK), tl.float32)
    moved_terms = tl.zeros((_TILE_ROWS, _TILE_RANK), tl.float32)
    for first in range(0, rank, _TILE_RANK):
        ranks = first + tl.arange(0, _TILE_RANK)[None, :]
        mask = exists[:, None] & (ranks < rank)
        low_rank, direction = tl.load(low_ranks + ranks, mask, 0.0), tl.load(directions + ranks, mask, 0.0)
        inside_terms += low_rank * low_rank
        moved_terms += direction * direction
    inside = tl.sum(inside_terms, axis=1)
    whole = tl.load(read_pointer(record + _ROW_SQUARES, tl.float32) + row, exists, 0.0)
    usable = is_finite(inside) & is_finite(whole)
    scale = square_root(tl.sum(moved_terms, axis=1)) / (square_root(inside) + _NORM_EPS)
    scale = tl.where(usable & is_finite(scale), scale, 0.0)
    tl.store(read_pointer(record + _ROW_SCALE, tl.float32) + row, scale, exists)

    outside = tl.where(usable, tl.maximum(whole - inside, 0.0), 0.0).to(tl.float64)
    partials = read_pointer(record + _PARTIALS, tl.float64) + program * 3
    tl.store(partials, tl.sum(outside * scale.to(tl.float64) * scale.to(tl.float64)))
    tl.store(partials + 1, tl.sum(outside))
    tl.store(partials + 2, tl.sum(tl.where(usable, whole, float("inf")).to(tl.float64)))


@triton.jit
def _sum_kernel(table: tl.tensor) -> None:
    record, matrix = locate(table)
    ranges = tl.cdiv(tl.load(record + _ROW_COUNT), _TILE_ROWS).to(tl.int32)
    partials = read_pointer(record + _PARTIALS, tl.float64) + matrix * ranges * 3
    which = tl.arange(0, 4)
    terms = tl.zeros((128, 4), tl.float64)
    for first in range(0, ranges, 128):
        index = first + tl.arange(0, 128)[:, None]
        terms += tl.load(partials + index * 3 + which[None, :], (index < ranges) & (which[None, :] < 3), 0.0)
    tl.store(read_pointer(record + _SUMS, tl.float64) + matrix * 3 + which, tl.sum(terms, axis=0), which < 3)


@triton.jit
def _limit(record: tl.tensor, matrix: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The norm of the residual's update and the factor that limits it, in fp64."""
    norm = tl.sqrt(tl.load(read_pointer(record + _SUMS, tl.float64) + matrix * 3))
    last_norm = tl.load(read_pointer(record + _LAST_NORM, tl.float32) + matrix)
    ceiling = last_norm.to(tl.float64) * read_double(record + _GROWTH_LIMIT)
    limited = (ceiling > 0) & (norm > ceiling)
    return norm, tl.where(limited, ceiling, 1.0) / tl.where(limited, norm, 1.0)


@triton.jit
def _fold_kernel(table: tl.tensor) -> None:
    record, program = locate(table)
    matrix, row, exists = _own_rows(record, program)
    _, limit = _limit(record, matrix)
    scales = read_pointer(record + _ROW_SCALE, tl.float32) + row
    scale = tl.load(scales, exists, 0.0) * limit.to(tl.float32)
    rank = tl.load(record + _RANK_COUNT).to(tl.int32)
    low_ranks = read_pointer(record + _LOW_RANK, tl.float32) + row[:, None] * rank
    directions = read_pointer(record + _DIRECTION, tl.float32) + row[:, None] * rank
    for first in range(0, rank, _TILE_RANK):
        ranks = first + tl.arange(0, _TILE_RANK)[None, :]
        mask = (exists & (scale != 0))[:, None] & (ranks < rank)
        folded = tl.load(directions + ranks, mask) - scale[:, None] * tl.load(low_ranks + ranks, mask)
        tl.store(directions + ranks, folded, mask)
    tl.debug_barrier()  # Several warps read each scale.
    tl.store(scales, scale, exists)


@triton.jit
def _remember_kernel(table: tl.tensor) -> None:
    record, matrix = locate(table)
    norm, limit = _limit(record, matrix)
    sums = read_pointer(record + _SUMS, tl.float64) + matrix * 3
    limited = (norm * limit).to(tl.float32)
    # A stored norm near zero would switch the residual off for good.
    matters = tl.sqrt(tl.load(sums + 1)) > tl.sqrt(tl.load(sums + 2)) * read_float(record + _NEGLIGIBLE)
    tl.store(read_pointer(record + _LAST_NORM, tl.float32) + matrix, limited, matters & is_finite(limited))
