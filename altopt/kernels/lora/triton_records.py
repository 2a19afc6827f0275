"""Reading a `PairRecord` (csrc/common/lora.h) and its working memory."""

import triton
import triton.language as tl

from altopt.kernels.lora.spec import FACTOR_RECORD, PAIR_RECORD
from altopt.kernels.triton.records import fields, read_pointer

FACTOR_FIELDS = tl.constexpr(len(FACTOR_RECORD))
WEIGHT, GRAD, M, V, STEPS, CORRECTIONS, LENGTH = fields(FACTOR_RECORD, "weight grad m v steps corrections length")
POSITION, STEP, OFFSET = fields(FACTOR_RECORD, "seed.position seed.step seed.offset")
COEFFICIENTS, CORRECTION, LR, KEEP = fields(FACTOR_RECORD, "adam.beta1 adam.correction move.lr move.keep")
SKIPPED, SCRATCH, RANK, EXPERTS = fields(PAIR_RECORD, "skipped scratch rank experts")
INTERLEAVED, PRECONDITIONED, DAMPING = fields(PAIR_RECORD, "interleaved preconditioned damping")


@triton.jit
def expert_scratch(record: tl.tensor, expert: tl.tensor, SPLITS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The expert's two inverses and parts of a Gram matrix, as `PairJob.scratch_size` counts them, and its use."""
    rank = tl.load(record + RANK)
    size = 1 + tl.load(record + PRECONDITIONED) * (2 + SPLITS) * rank * rank
    flag = read_pointer(record + SCRATCH, tl.float64) + expert * size
    return flag + 1, tl.load(flag, tl.load(record + EXPERTS) > 1, 1.0) != 0


@triton.jit
def expert_span(record: tl.tensor, expert: tl.tensor, SIDE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The index of the expert's first element in a factor's tensors, the spacing of its elements, and their number."""
    size = tl.load(record + RANK) * tl.load(record + SIDE * FACTOR_FIELDS + LENGTH)
    interleaved = tl.load(record + INTERLEAVED) * SIDE != 0
    return tl.where(interleaved, expert, expert * size), tl.where(interleaved, tl.load(record + EXPERTS), 1), size


@triton.jit
def tile_at(
    record: tl.tensor,
    expert: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    columns: tl.tensor,
    SIDE: tl.constexpr,
    SPACED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where `rows` and the columns `first + columns` of a (rank, length) factor lie: an int64 start, int32 offsets
    from it, and which are inside. Without `SPACED` the compiler knows which elements are neighbours."""
    start, spacing, _ = expert_span(record, expert, SIDE)
    rank, length = tl.load(record + RANK).to(tl.int32), tl.load(record + SIDE * FACTOR_FIELDS + LENGTH)
    if SIDE == 0:
        start, offsets = start + first, rows * length.to(tl.int32) + columns
    else:
        start, offsets = start + first * rank * spacing, columns * rank + rows
    if SPACED:
        offsets *= spacing.to(tl.int32)
    return start, offsets, (rows < rank) & (columns < tl.minimum(length - first, 1 << 30).to(tl.int32))
