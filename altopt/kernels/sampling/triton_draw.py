"""The draw, in one program. csrc/common/sampling.h explains the steps."""

import torch
import triton
import triton.language as tl

from altopt.kernels.sampling.spec import DrawJob

_INFINITY = tl.constexpr(float("inf"))
_CERTAIN = tl.constexpr(2.0**32)


def draw(job: DrawJob) -> None:
    size = job.scores.numel()
    block, warps = (128, 1) if size <= 128 else (2048, 16)
    # In halves that fit 32 bits, because an integer's size decides its type, and each type is compiled anew.
    halves = (*divmod(job.target, 1 << 31), *divmod(job.offset, 1 << 31))
    tensors, slots = (job.scores, job.factors, job.survivors, *job.out), job.out.chosen.numel()
    with torch.cuda.device_of(job.scores):
        _draw_kernel[(1,)](*tensors, size, slots, *halves, job.budget, BLOCK=block, num_warps=warps)


@triton.jit
def _scores(scores: tl.tensor, factors: tl.tensor, items: tl.tensor, size: tl.tensor) -> tl.tensor:
    values = tl.load(scores + items, mask=items < size, other=0.0).to(tl.float64)
    if factors is not None:
        values *= tl.load(factors + items, mask=items < size, other=0.0).to(tl.float64)
    return values


@triton.jit
def _units(values: tl.tensor, c: tl.tensor, keep_all: tl.tensor) -> tl.tensor:
    probabilities = tl.where(keep_all, (values > 0).to(tl.float64), tl.minimum(c * values, 1.0))
    return (probabilities * _CERTAIN).to(tl.int64)


@triton.jit(do_not_specialize=["size", "slots", "target_high", "target_low", "offset_high", "offset_low"])
def _draw_kernel(
    scores: tl.tensor,
    factors: tl.tensor,
    survivors: tl.tensor,
    chosen: tl.tensor,
    scale: tl.tensor,
    drawn: tl.tensor,
    probabilities: tl.tensor,
    size: tl.tensor,
    slots: tl.tensor,
    target_high: tl.tensor,
    target_low: tl.tensor,
    offset_high: tl.tensor,
    offset_low: tl.tensor,
    budget: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    lanes = tl.arange(0, BLOCK)
    offset = (offset_high.to(tl.int64) << 31) + offset_low
    target_units = (target_high.to(tl.int64) << 31) + target_low
    if survivors is not None:
        target_units *= tl.load(survivors)
    target = target_units.to(tl.float64) / _CERTAIN

    counts = tl.zeros((BLOCK,), tl.int32)
    sums = tl.zeros((BLOCK,), tl.float64)
    squares = tl.zeros((BLOCK,), tl.float64)
    for first in range(0, size, BLOCK):
        values = _scores(scores, factors, first + lanes, size)
        counts += (values > 0).to(tl.int32)
        sums += values
        squares += values * values
    rest = tl.sum(sums)
    positive = tl.sum(counts).to(tl.float64)
    keep_all = positive <= target
    if budget is not None:
        target = tl.maximum(target * positive, 1.0)
        allowed_variance = tl.sum(squares) * budget
        keep_all = (positive <= target) | (allowed_variance == 0)

    if rest < _INFINITY:
        c = rest * 0
        capped = size * 0
        previous = capped - 1
        while (capped != previous) & (rest > 0) & (keep_all == 0):
            c = tl.maximum(c, (target - capped.to(tl.float64)) / rest)
            if budget is not None:
                c = tl.maximum(c, rest / (allowed_variance + tl.sum(squares)))
            counts = tl.zeros((BLOCK,), tl.int32)
            sums = tl.zeros((BLOCK,), tl.float64)
            squares = tl.zeros((BLOCK,), tl.float64)
            for first in range(0, size, BLOCK):
                values = _scores(scores, factors, first + lanes, size)
                counts += (c * values >= 1).to(tl.int32)
                sums += tl.where(c * values >= 1, 0.0, values)
                squares += tl.where(c * values >= 1, 0.0, values * values)
            previous = capped
            capped = tl.sum(counts)
            rest = tl.sum(sums)

        totals = tl.zeros((BLOCK,), tl.int64)
        for first in range(0, size, BLOCK):
            totals += _units(_scores(scores, factors, first + lanes, size), c, keep_all)
        count = tl.minimum((tl.sum(totals) + offset) >> 32, slots.to(tl.int64))
        tl.store(drawn, count)

        reached = offset
        for first in range(0, size, BLOCK):
            items = first + lanes
            units = _units(_scores(scores, factors, items, size), c, keep_all)
            ends = reached + tl.cumsum(units, 0)
            reached += tl.sum(units)
            drawn_before = (ends - units) >> 32
            is_drawn = (ends >> 32) > drawn_before
            slot = tl.where(is_drawn, drawn_before, count + items - drawn_before)
            placed = (items < size) & (slot < slots)
            inverse = _CERTAIN / tl.maximum(units, 1).to(tl.float64)
            tl.store(chosen + slot, items.to(tl.int64), mask=placed)
            tl.store(scale + slot, tl.where(is_drawn, inverse.to(tl.float32), 0.0), mask=placed)
            tl.store(probabilities + items, units.to(tl.float32) * (1 / _CERTAIN), mask=items < size)
    else:
        tl.store(drawn, slots.to(tl.int64))
        not_a_number = tl.full((BLOCK,), 0x7FC00000, tl.int32).to(tl.float32, bitcast=True)
        for first in range(0, size, BLOCK):
            items = first + lanes
            tl.store(chosen + items, items.to(tl.int64), mask=items < slots)
            tl.store(scale + items, not_a_number, mask=items < slots)
            tl.store(probabilities + items, not_a_number, mask=items < size)
