"""The polar factor `X(XᵀX)^(−1/2)` of a batch of thin matrices, in memory that the caller gives it.

All but two products are of rank by rank matrices, and nothing is read on the host. The Gram matrix gets a floor above
the noise in `X`, so that a direction which holds only rounding does not become a whole step.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from altopt.kernels.codec import SMALLEST_ABSMAX
from altopt.kernels.linalg import largest_in

SQUARES = 5
"""How many batches of rank by rank matrices it needs."""
_LEAST_FLOOR = 1e-6  # Of the trace. Below it are the rounding of fp32 products, and that of a whole gradient in bf16.
_OWN_ROUNDING = 1e-4  # Of a column's energy. A projection in bf16 has noise of about 1e-6 of it.
_CODE_VARIANCES = {32: (0.0, 0.0), 8: (3e-4, 0.0), 4: (0.0, 1 / 294)}
"""What one rounding of the momentum adds to a column's energy: a share of its own, and of the strongest column's."""
_MARGIN = 16  # A direction that holds only noise moves by about a quarter of a step.


class Noise(NamedTuple):
    """Floors for the Gram matrix's diagonal, as shares of each entry and of the largest."""

    own: float
    strongest: float

    @staticmethod
    def of(bits: int, momentum: float) -> "Noise":
        """Each step's rounding stays in the momentum, and fades as that does."""
        own, strongest = (_MARGIN * each * momentum**4 / (1 - momentum**2) for each in _CODE_VARIANCES[bits])
        return Noise(min(own, 1.0) + _OWN_ROUNDING, min(strongest, 1.0))


def _stretches() -> list[float]:
    """A step of Newton and Schulz's is `s ← (3 − s²)s/2`. Stretching `s` first makes the smallest grow 2.6-fold."""
    smallest, stretches = math.sqrt(_LEAST_FLOOR / 2), []
    while smallest < 0.9999:
        stretches.append(stretch := math.sqrt(3 / (1 + smallest + smallest**2)) if smallest > 0.02 else 1.7)
        smallest = (3 - (stretch * smallest) ** 2) * stretch * smallest / 2
    return stretches


_STRETCHES = _stretches()


def polar(
    x: Tensor,
    result: Tensor,
    squares: Tensor,
    gains: Tensor,
    bits: int,
    momentum: float,
    eps: float,
    groups: Sequence["dist.ProcessGroup"],
) -> None:
    """Leave each matrix's polar factor, times its gain, in `result`. `x` is overwritten.

    Each process along `groups` has some rows of every matrix.
    """
    largest, noise = largest_in(x), Noise.of(bits, momentum)
    for group in groups:
        dist.all_reduce(largest, dist.ReduceOp.MAX, group=group)
    size = largest.clamp_(min=max(SMALLEST_ABSMAX, eps))[:, None]
    x.div_(size[:, None])  # Squares are taken only of values up to 1, so that none overflows or is lost.
    gram = torch.bmm(x.mT, x, out=squares[0])
    for group in groups:
        dist.all_reduce(gram, group=group)
    diagonal = gram.diagonal(dim1=1, dim2=2)
    diagonal.add_(diagonal.amax(1, keepdim=True).mul_(noise.strongest).add(diagonal, alpha=noise.own))
    trace = diagonal.sum(1, keepdim=True).clamp_(min=1.0)
    diagonal.add_(trace, alpha=_LEAST_FLOOR)
    gram.div_(trace.mul_(1 + _LEAST_FLOOR)[:, None])
    factor = _inverse_root(squares).mul_(trace.rsqrt_().mul_(gains[:, None])[:, None])
    torch.bmm(x, factor, out=result)


def _inverse_root(squares: Tensor) -> Tensor:
    """That of `squares[0]`, with eigenvalues from the floor to 1. Finding the root beside it keeps this stable."""
    root, inverse, step, spare, identity = squares
    identity.zero_().diagonal(dim1=1, dim2=2).fill_(1)
    inverse.copy_(identity)
    for stretch in _STRETCHES:
        torch.baddbmm(identity, inverse, root, beta=1.5 * stretch, alpha=-0.5 * stretch**3, out=step)
        root, spare = torch.bmm(root, step, out=spare), root
        inverse, spare = torch.bmm(step, inverse, out=spare), inverse
    return inverse
