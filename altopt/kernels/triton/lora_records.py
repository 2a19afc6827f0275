"""Reading a `PairRecord` (csrc/common/lora.h) and its working memory."""

import triton
import triton.language as tl

from altopt.kernels.triton.records import read_pointer

WEIGHT, GRAD, M, V, STEPS, LENGTH = map(tl.constexpr, range(6))
POSITION, STEP, OFFSET, BETA1, BETA2, EPS, LR, KEEP, CORRECT_BIAS = map(tl.constexpr, range(8, 17))
FACTOR_WORDS = tl.constexpr(18)
SKIPPED, SCRATCH, RANK, EXPERTS, INTERLEAVED, SIMULTANEOUS, PRECONDITIONED, DAMPING = map(tl.constexpr, range(36, 44))


@triton.jit
def read_double(field: tl.tensor) -> tl.tensor:
    return tl.load(field).to(tl.float64, bitcast=True)


@triton.jit
def expert_scratch(record: tl.tensor, expert: tl.tensor, SPLITS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The expert's two inverses and parts of a Gram matrix, as `records_with_scratch` lays them out, and its use."""
    rank = tl.load(record + RANK)
    size = 1 + tl.load(record + PRECONDITIONED) * (2 + SPLITS) * rank * rank
    flag = read_pointer(record + SCRATCH, tl.float64) + expert * size
    return flag + 1, tl.load(flag, tl.load(record + EXPERTS) > 1, 1.0) != 0


@triton.jit
def expert_span(record: tl.tensor, expert: tl.tensor, SIDE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The index of the expert's first element in a factor's tensors, the spacing of its elements, and their number."""
    size = tl.load(record + RANK) * tl.load(record + SIDE * FACTOR_WORDS + LENGTH)
    interleaved = tl.load(record + INTERLEAVED) * SIDE != 0
    return tl.where(interleaved, expert, expert * size), tl.where(interleaved, tl.load(record + EXPERTS), 1), size


@triton.jit
def element_at(
    record: tl.tensor, expert: tl.tensor, row: tl.tensor, column: tl.tensor, SIDE: tl.constexpr, SPACED: tl.constexpr
) -> tl.tensor:
    """Indices in a factor's tensors, seen as (rank, length). Without `SPACED` the compiler knows which are adjacent."""
    start, spacing, _ = expert_span(record, expert, SIDE)
    within = row * tl.load(record + LENGTH) + column if SIDE == 0 else column * tl.load(record + RANK) + row
    if SPACED:
        within *= spacing
    return start + within
