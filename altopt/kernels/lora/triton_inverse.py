"""A factor's preconditioner, in fp64: the Gram matrix of its partner, and its damped inverse."""

import triton
import triton.language as tl

from altopt.kernels.lora.spec import RESCUE_DAMPING, SMALLEST_PIVOT
from altopt.kernels.lora.triton_records import DAMPING, FACTOR_FIELDS, LENGTH, RANK, WEIGHT, expert_scratch, tile_at
from altopt.kernels.triton.numerics import widen
from altopt.kernels.triton.records import locate, read_double, read_pointer

_SMALLEST_PIVOT, _RESCUE_DAMPING = tl.constexpr(SMALLEST_PIVOT), tl.constexpr(RESCUE_DAMPING)


@triton.jit
def load_doubles(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """A tile as an operand of an fp64 `tl.dot`."""
    stored = tl.load(pointers, inside)
    values = tl.where(inside, widen(stored), 0.0)
    if stored.dtype != tl.float32:
        # Triton 3.6 cannot compile an fp64 product whose operand it traces to a 16-bit load. A sum of one hides that.
        values = tl.sum(values[:, :, None], 2)
    return values.to(tl.float64)


@triton.jit
def gram_kernel(
    table: tl.tensor,
    PARTNER: tl.constexpr,
    DTYPE: tl.constexpr,
    SPACED: tl.constexpr,
    BLOCK: tl.constexpr,
    TILES: tl.constexpr,
    SPLITS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One program sums one part of one tile."""
    record, program = locate(table)
    expert, split = program // (TILES * TILES * SPLITS), program // (TILES * TILES) % SPLITS
    rows = (program // TILES % TILES).to(tl.int32) * BLOCK + tl.arange(0, BLOCK)[:, None]
    others = (program % TILES).to(tl.int32) * BLOCK + tl.arange(0, BLOCK)[None, :]
    matrices, used = expert_scratch(record, expert, SPLITS)
    factor = record + PARTNER * FACTOR_FIELDS
    rank, length, weights = tl.load(record + RANK), tl.load(factor + LENGTH), read_pointer(factor + WEIGHT, DTYPE)
    gram = tl.zeros((BLOCK, BLOCK), tl.float64)
    for turn in range(tl.where(used, tl.cdiv(length, SPLITS * DEPTH), 0).to(tl.int32)):
        first, columns = (turn * SPLITS + split) * DEPTH, tl.arange(0, DEPTH)
        start, offsets, inside = tile_at(record, expert, rows, first, columns[None, :], PARTNER, SPACED)
        left = load_doubles(weights + start + offsets, inside)
        if TILES == 1:
            right = tl.trans(left)
        else:
            start, offsets, inside = tile_at(record, expert, others, first, columns[:, None], PARTNER, SPACED)
            right = load_doubles(weights + start + offsets, inside)
        gram = tl.dot(left, right, gram, input_precision="ieee", out_dtype=tl.float64)
    tl.store(matrices + ((2 + split) * rank + rows) * rank + others, gram, (rows < rank) & (others < rank))


@triton.jit
def inverse_kernel(
    table: tl.tensor, SIDE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, SPLITS: tl.constexpr
) -> None:
    """One program inverts one matrix, and once more if the damping must be raised."""
    record, expert = locate(table)
    matrices, used = expert_scratch(record, expert, SPLITS)
    rank = tl.load(record + RANK).to(tl.int32)
    inverse, parts = matrices + SIDE * rank * rank, matrices + 2 * rank * rank
    if used:
        columns = tl.arange(0, WIDTH)
        diagonal = _summed(parts + columns * (rank + 1), columns < rank, rank, SPLITS)
        damping = read_double(record + DAMPING)
        if _invert(parts, inverse, rank, damping, ROWS, WIDTH, SPLITS) != 0:
            largest = tl.max(diagonal)
            raised = damping + _RESCUE_DAMPING * tl.where(largest > 0, largest, 1.0)
            _invert(parts, inverse, rank, raised, ROWS, WIDTH, SPLITS)


@triton.jit
def _summed(parts: tl.tensor, inside: tl.tensor, rank: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    total = tl.load(parts, inside, 0.0)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(parts + split * rank * rank, inside, 0.0)
    return total


@triton.jit
def _invert(
    parts: tl.tensor,
    inverse: tl.tensor,
    rank: tl.tensor,
    damping: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """Sweep each pivot in turn, and count the unsound ones. A large matrix fits no registers, so it stays in memory.

    A sweep keeps the matrix symmetric, so the pivot's row serves as its column, and ends at minus the inverse.
    """
    columns = tl.arange(0, WIDTH)[None, :]
    tl.debug_barrier()  # An earlier attempt may still be writing.
    for top in range(0, rank, ROWS):
        rows = top + tl.arange(0, ROWS)[:, None]
        at, inside = rows * rank + columns, (rows < rank) & (columns < rank)
        gram = _summed(parts + at, inside, rank, SPLITS)
        tl.store(inverse + at, tl.where(rows == columns, gram + damping, gram), inside)
    unsound = 0
    for pivot in range(rank):
        tl.debug_barrier()
        pivot_row = tl.load(inverse + pivot * rank + columns, columns < rank, 0.0)
        value = tl.load(inverse + pivot * rank + pivot)
        sound = value > _SMALLEST_PIVOT * (_summed(parts + pivot * rank + pivot, pivot < rank, rank, SPLITS) + damping)
        unsound += tl.where(sound, 0, 1)
        reciprocal = 1.0 / tl.where(sound, value, 1.0)
        across = tl.where(columns == pivot, -1.0, pivot_row)
        for top in range(0, rank, ROWS):
            rows = top + tl.arange(0, ROWS)[:, None]
            at, inside = rows * rank + columns, (rows < rank) & (columns < rank)
            down = tl.where(rows == pivot, -1.0, tl.load(inverse + rows * rank + pivot, rows < rank, 0.0))
            entries = tl.where((rows == pivot) | (columns == pivot), 0.0, tl.load(inverse + at, inside, 0.0))
            swept = entries - down * across * reciprocal
            tl.debug_barrier()  # Other threads may still be reading what this one is about to replace.
            tl.store(inverse + at, tl.where(pivot == rank - 1, -swept, swept), inside)
    return unsound
