"""Finding which packed experts were used, and stepping a factor."""

import triton
import triton.language as tl

from altopt.kernels.lora import triton_records as fields
from altopt.kernels.lora.triton_inverse import load_doubles
from altopt.kernels.lora.triton_records import expert_scratch, expert_span, tile_at
from altopt.kernels.triton.numerics import is_finite, widen
from altopt.kernels.triton.random import WEIGHT_ROUNDING, stream_key
from altopt.kernels.triton.records import locate, read_float, read_pointer
from altopt.kernels.triton.update import adam_direction, moved_weight, read_coefficients


@triton.jit
def usage_kernel(
    table: tl.tensor, A_GRAD: tl.constexpr, B_GRAD: tl.constexpr, SPAN: tl.constexpr, SPLITS: tl.constexpr
) -> None:
    """One program finds whether one expert has a gradient, and counts its step. A frozen factor's dtype is None."""
    record, expert = locate(table)
    used = expert < 0
    if A_GRAD is not None:
        used = _has_gradient(record, expert, used, 0, A_GRAD, SPAN)
    if B_GRAD is not None:
        used = _has_gradient(record, expert, used, 1, B_GRAD, SPAN)
    matrices, _ = expert_scratch(record, expert, SPLITS)
    tl.store(matrices - 1, used.to(tl.float64))
    for side in tl.static_range(2):
        field = record + side * fields.FACTOR_FIELDS + fields.STEPS
        tl.atomic_add(read_pointer(field, tl.int64) + expert, 1, used & (tl.load(field) != 0))


@triton.jit
def _has_gradient(
    record: tl.tensor, expert: tl.tensor, used: tl.tensor, SIDE: tl.constexpr, DTYPE: tl.constexpr, SPAN: tl.constexpr
) -> tl.tensor:
    start, spacing, size = expert_span(record, expert, SIDE)
    grads = read_pointer(record + SIDE * fields.FACTOR_FIELDS + fields.GRAD, DTYPE) + start
    first = size * 0
    while (first < size) & ~used:
        at = first + tl.arange(0, SPAN)
        nonzero = (at < size) & (widen(tl.load(grads + at * spacing, at < size)) != 0)
        used = tl.max(nonzero.to(tl.int32)) != 0
        first += SPAN
    return used


@triton.jit
def preconditioned_kernel(
    table: tl.tensor,
    SIDE: tl.constexpr,
    DTYPE: tl.constexpr,
    GRAD_DTYPE: tl.constexpr,
    ADAM: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    SPACED: tl.constexpr,
    BLOCK: tl.constexpr,
    TILES: tl.constexpr,
    COLUMNS: tl.constexpr,
    TURNS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """One program steps `BLOCK` rows of `TURNS · COLUMNS` columns."""
    record, program = locate(table)
    factor = record + SIDE * fields.FACTOR_FIELDS
    rank, length = tl.load(record + fields.RANK).to(tl.int32), tl.load(factor + fields.LENGTH)
    spans = tl.cdiv(length, TURNS * COLUMNS)
    expert, first = program // TILES // spans, program // TILES % spans * (TURNS * COLUMNS)
    rows = (program % TILES).to(tl.int32) * BLOCK + tl.arange(0, BLOCK)[:, None]
    matrices, used = expert_scratch(record, expert, SPLITS)
    if used:
        inverse, grads = matrices + SIDE * rank * rank, read_pointer(factor + fields.GRAD, GRAD_DTYPE)
        correction, key = _at_step(factor, expert)
        unusable = tl.zeros((BLOCK, COLUMNS), tl.int1)
        for turn in range(tl.minimum(tl.cdiv(length - first, COLUMNS), TURNS).to(tl.int32)):
            left, columns = first + turn * COLUMNS, tl.arange(0, COLUMNS)[None, :]
            solved = tl.zeros((BLOCK, COLUMNS), tl.float64)
            for tile in range(TILES):
                inner = tile * BLOCK + tl.arange(0, BLOCK)
                entries = tl.load(inverse + rows * rank + inner[None, :], (rows < rank) & (inner[None, :] < rank), 0.0)
                start, at, inside = tile_at(record, expert, inner[:, None], left, columns, SIDE, SPACED)
                grad = load_doubles(grads + start + at, inside)
                solved = tl.dot(entries, grad, solved, input_precision="ieee", out_dtype=tl.float64)
            start, at, inside = tile_at(record, expert, rows, left, columns, SIDE, SPACED)
            rounded = solved.to(tl.float32)
            unusable |= _step(factor, rounded, start, at, inside, correction, key, DTYPE, ADAM, STOCHASTIC)
        _report(record, unusable, SIDE)


@triton.jit
def plain_kernel(
    table: tl.tensor,
    SIDE: tl.constexpr,
    DTYPE: tl.constexpr,
    GRAD_DTYPE: tl.constexpr,
    ADAM: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    SPACED: tl.constexpr,
    SPAN: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """One program steps `SPAN` elements, without preconditioning."""
    record, program = locate(table)
    factor = record + SIDE * fields.FACTOR_FIELDS
    spans = tl.cdiv(tl.load(record + fields.RANK) * tl.load(factor + fields.LENGTH), SPAN)
    expert, first, at = program // spans, program % spans * SPAN, tl.arange(0, SPAN)
    _, used = expert_scratch(record, expert, SPLITS)
    start, spacing, size = expert_span(record, expert, SIDE)
    if used:
        start, inside = start + first * spacing, at < tl.minimum(size - first, SPAN).to(tl.int32)
        if SPACED:
            at *= spacing.to(tl.int32)
        grad = widen(tl.load(read_pointer(factor + fields.GRAD, GRAD_DTYPE) + start + at, inside))
        correction, key = _at_step(factor, expert)
        _report(record, _step(factor, grad, start, at, inside, correction, key, DTYPE, ADAM, STOCHASTIC), SIDE)


@triton.jit
def _at_step(factor: tl.tensor, expert: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The bias correction and the key of the random bits, at this expert's own step."""
    counted = tl.load(factor + fields.STEPS) != 0
    step = tl.load(read_pointer(factor + fields.STEPS, tl.int64) + expert, counted, 0) + tl.load(factor + fields.STEP)
    corrections = read_pointer(factor + fields.CORRECTIONS, tl.float32)
    given = tl.load(factor + fields.CORRECTIONS) != 0
    correction = tl.where(given, tl.load(corrections + expert, given, 0.0), read_float(factor + fields.CORRECTION))
    return correction, stream_key(tl.load(factor + fields.POSITION), step, WEIGHT_ROUNDING)


@triton.jit
def _step(
    factor: tl.tensor,
    grad: tl.tensor,
    start: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    correction: tl.tensor,
    key: tl.tensor,
    DTYPE: tl.constexpr,
    ADAM: tl.constexpr,
    STOCHASTIC: tl.constexpr,
) -> tl.tensor:
    """Step the elements `start + at`, and return which of them had an unusable gradient."""
    weights = read_pointer(factor + fields.WEIGHT, DTYPE) + start + at
    weight = widen(tl.load(weights, inside))
    if ADAM:
        ms = read_pointer(factor + fields.M, tl.float32) + start + at
        vs = read_pointer(factor + fields.V, tl.float32) + start + at
        gain1, gain2, eps, _ = read_coefficients(factor + fields.COEFFICIENTS)
        m, v = tl.load(ms, inside, 0.0), tl.load(vs, inside, 0.0)
        direction, m, v, usable = adam_direction(grad, m, v, gain1, gain2, eps, correction)
        tl.store(ms, m, inside)
        tl.store(vs, v, inside)
    else:
        usable = is_finite(grad * grad)
        direction = tl.where(usable, grad, 0.0)
    lr, keep = read_float(factor + fields.LR), read_float(factor + fields.KEEP)
    elements = (tl.load(factor + fields.OFFSET) + start).to(tl.uint32) + at.to(tl.uint32)
    tl.store(weights, moved_weight(weight, direction, lr, keep, key, elements, DTYPE, STOCHASTIC), inside)
    return inside & ~usable


@triton.jit
def _report(record: tl.tensor, unusable: tl.tensor, SIDE: tl.constexpr) -> None:
    tl.store(read_pointer(record + fields.SKIPPED, tl.int32) + SIDE, 1, tl.max(unusable.to(tl.int32)) != 0)
