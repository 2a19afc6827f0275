"""Newton and Schulz's iteration on a batch of matrices, in memory that the caller gives it.

With `X` short side first and `R = XXᵀ`, a step is `X ← Z·X` for `Z = a + b·R + c·R²`. The next `R` is then `Z·R·Z`, so
a *round* of several steps can work on small squares alone, and multiply `X` once, by the product of their `Z`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from altopt.kernels.codec import SMALLEST_ABSMAX

_MOST_STEPS_IN_A_ROUND = 3  # Each step multiplies the rounding in `R` by about twelve.
_SMALLEST_STRIP = 96


class Numbers(NamedTuple):
    a: float
    b: float
    c: float
    eps: float


def rounds_of(steps: int, height: int, width: int, dtype: torch.dtype) -> list[int]:
    """The number of steps in each round. Longer rounds pay for oblong matrices, and need fp32's precision."""
    is_oblong = max(height, width) >= 2 * min(height, width)
    count = -(-steps // _MOST_STEPS_IN_A_ROUND) if is_oblong and dtype is torch.float32 else steps
    return [(steps + at) // count for at in range(count)]


def orthogonalise(
    buffers: Tensor, squares: Tensor, norms: Tensor | None, rounds: list[int], numbers: Numbers, gain: float
) -> None:
    """From `buffers[0]`, leave `gain` times the result in `buffers[len(rounds) % 2]`.

    `squares` has room for one batch of `R`, or for two if a round has several steps. `norms` may hold, for each matrix,
    the norms of its parts.
    """
    x, other = buffers
    _normalise(x, norms, numbers.eps, 1.0 if rounds else gain)
    is_tall = x.shape[1] > x.shape[2]
    for number, steps in enumerate(rounds, start=1):
        short = x.mT if is_tall else x
        spare = other.view(-1)[: squares.numel()].view(squares.shape)
        _symmetric_product(spare[0], short, short.mT)
        factor = _product_of_steps(spare[0], spare[-1], squares, steps, numbers)
        other.baddbmm_(*((x, factor) if is_tall else (factor, x)), beta=0, alpha=gain if number == len(rounds) else 1)
        x, other = other, x


def _normalise(x: Tensor, norms: Tensor | None, eps: float, gain: float) -> None:
    """Squares are taken only of values near 1, so that none overflows or is lost."""
    unit: Tensor | float = 1.0
    if norms is None:
        largest = torch.maximum(x.amax((1, 2)), -x.amin((1, 2))).float().clamp(min=SMALLEST_ABSMAX)
        unit = largest.log2().floor().neg().exp2()[:, None]
        norms = torch.linalg.vector_norm(x.mul_(unit[:, None].to(x.dtype)), dim=2).float()
    largest = norms.amax(dim=1, keepdim=True).clamp(min=SMALLEST_ABSMAX)
    norm = largest * (norms / largest).square().sum(dim=1, keepdim=True).sqrt()
    x.mul_((gain / norm.clamp(min=SMALLEST_ABSMAX).clamp(min=eps * unit))[:, None].to(x.dtype))


def _product_of_steps(gram: Tensor, spare: Tensor, squares: Tensor, steps: int, numbers: Numbers) -> Tensor:
    total = squares[0]
    for step in range(steps):
        factor = squares[min(step, 1)].copy_(gram)
        _symmetric_product(factor, gram, gram, beta=numbers.b, alpha=numbers.c)
        factor.diagonal(dim1=1, dim2=2).add_(numbers.a)
        if step:
            _symmetric_product(spare, factor, total)
            total.copy_(spare)
        if step < steps - 1:
            _symmetric_product(spare, factor, gram)
            _symmetric_product(gram, spare, factor)
    return total


def _symmetric_product(out: Tensor, left: Tensor, right: Tensor, beta: float = 0, alpha: float = 1) -> None:
    """`out ← beta·out + alpha·left·right`. In fp32 on a CPU it pays to compute the lower strips, and mirror them."""
    side = out.shape[1]
    strips = min(4, side // _SMALLEST_STRIP) if out.is_cpu and out.dtype is torch.float32 else 1
    if strips < 2:
        out.baddbmm_(left, right, beta=beta, alpha=alpha)
        return
    for strip in range(strips):
        top, bottom = side * strip // strips, side * (strip + 1) // strips
        out[:, top:bottom, :bottom].baddbmm_(left[:, top:bottom], right[:, :, :bottom], beta=beta, alpha=alpha)
        out[:, :top, top:bottom] = out[:, top:bottom, :top].mT
