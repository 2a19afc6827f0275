"""One program for each row. It reads the row once for the summary, and once more as it writes the gradient."""

import torch
import triton
import triton.language as tl

from altopt.kernels.softmax.spec import SoftmaxJob, Summary
from altopt.kernels.triton.numerics import LARGEST_FLOAT, narrow, widen

_BLOCK = 4096
_FIELDS = tl.constexpr(len(Summary._fields))


def softmax_gradient(job: SoftmaxJob) -> None:
    (height, width), numbers = job.products.shape, map(float, (*job.curve, job.gain))
    options = {"IS_CAPPED": bool(job.curve.inner), "IS_SUMMARISED": job.is_summarised, "BLOCK": _BLOCK}
    with torch.cuda.device_of(job.products):
        _softmax_kernel[(height,)](*job[:3], width, *numbers, **options, num_warps=8)


@triton.jit
def _capped(x: tl.tensor, inner: tl.tensor, IS_CAPPED: tl.constexpr) -> tl.tensor:
    """`tanh(inner · x)` under a cap. Near zero the formula would cancel, so a series takes its place."""
    if IS_CAPPED:
        x *= inner
        square, decay = x * x, tl.exp(-2 * tl.abs(x))
        series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
        x = tl.where(square < 0.0625, series, tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay))
    return x


@triton.jit
def _summarise(
    row: tl.tensor,
    target: tl.tensor,
    summary: tl.tensor,
    width: tl.tensor,
    outer: tl.tensor,
    inner: tl.tensor,
    IS_CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The sums are relative to the largest logit so far, and are rescaled when that grows."""
    largest, top, top_before = -LARGEST_FLOAT, float("-inf"), float("-inf")
    total, weighted, squares, plain = 0.0, 0.0, 0.0, 0.0
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        inside = columns < width
        x = tl.where(inside, widen(tl.load(row + columns, mask=inside, other=0.0)), float("-inf"))
        top = tl.maximum(top, tl.max(x))
        top_before = tl.maximum(top_before, tl.max(tl.where(columns < target, x, float("-inf"))))
        earlier, largest = largest, tl.maximum(largest, _capped(top, inner, IS_CAPPED))
        capped = _capped(x, inner, IS_CAPPED)
        shifted, drop = (capped - largest) * outer, tl.maximum((earlier - largest) * outer, -200.0)
        powers, shrink = tl.where(inside, tl.exp(shifted), 0.0), tl.exp(drop)
        weighted = shrink * (weighted + drop * total) + tl.sum(powers * tl.maximum(shifted, -200.0))
        total = shrink * total + tl.sum(powers)
        squares = shrink * shrink * squares + tl.sum(powers * powers)
        plain += tl.sum(tl.where(inside, capped, 0.0))
    has_target, log_sum = (target >= 0) & (target < width), tl.log(total)
    chosen = widen(tl.load(row + target, mask=has_target, other=0.0))
    tl.store(summary, largest)
    tl.store(summary + 1, log_sum)
    tl.store(summary + 2, tl.where(has_target, log_sum - (_capped(chosen, inner, IS_CAPPED) - largest) * outer, 0.0))
    tl.store(summary + 3, log_sum - weighted / total)
    tl.store(summary + 4, outer * plain / width)
    tl.store(summary + 5, tl.log(squares) - 2 * log_sum)
    tl.store(summary + 6, tl.where(has_target & (chosen == top) & (chosen > top_before), 1.0, 0.0))
    return largest, log_sum


@triton.jit
def _softmax_kernel(
    products: tl.tensor,
    targets: tl.tensor,
    summary: tl.tensor,
    width: tl.tensor,
    outer: tl.tensor,
    inner: tl.tensor,
    gain: tl.tensor,
    IS_CAPPED: tl.constexpr,
    IS_SUMMARISED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    row, target, summary = products + token * width, tl.load(targets + token), summary + token * _FIELDS
    if IS_SUMMARISED:
        largest, log_sum = tl.load(summary), tl.load(summary + 1)
    else:
        largest, log_sum = _summarise(row, target, summary, width, outer, inner, IS_CAPPED, BLOCK)
        tl.debug_barrier()  # Every thread must have read the target's product before one overwrites it.
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        capped = _capped(widen(tl.load(row + columns, mask=columns < width, other=0.0)), inner, IS_CAPPED)
        gradient = tl.exp((capped - largest) * outer - log_sum) - tl.where(columns == target, 1.0, 0.0)
        if IS_CAPPED:
            gradient *= 1 - capped * capped
        tl.store(row + columns, narrow(gradient * gain, products.dtype.element_ty), mask=columns < width)
