"""Keeping the 8-bit moments that a step left unchanged, such as an idle expert's. csrc/common/resting.h follows this.

An element *rests* if both its moments are as they were decoded, and not zero. It may share its block with elements that
move, and rounding it afresh to each new maximum of theirs would be a random walk. So such a block's scale moves only by
powers of two, and a resting code is rounded down when the scale grows, and up when it shrinks. Those two undo each
other, so errors do not add up: a value stays about a code from where it was, on the coarsest scale that it has met.
"""

import torch
from torch import Tensor

from altopt.kernels.codec import DROPPED_BITS, ONE_BITS, absmax_of, by_element, in_blocks

MANTISSA = 0x7FFFFF
ROUNDS_UP = (1 << DROPPED_BITS) - 1
LARGEST_FLOAT_BITS = 0x7F7FFFFF
LARGEST_RATIO = 2.0**24
"""Only zeros can meet a larger fall of the scale, and an infinite one would turn them into NaN."""


def scales_for(values: Tensor, rests: Tensor, old: Tensor) -> Tensor:
    """Each block's absolute maximum; or if some of it rests, the least `old` times a power of two that is no less."""
    magnitudes = values.abs()
    # A compiled kernel may decode the top code to just above its scale, which must not double it.
    largest = absmax_of(torch.where(rests, magnitudes.minimum(by_element(old, values)), magnitudes))
    start = old.view(torch.int32)
    bits = start + ((largest.view(torch.int32) - start + MANTISSA) & ~MANTISSA)
    return torch.where(in_blocks(rests).any(1), bits.clamp(max=LARGEST_FLOAT_BITS).view(torch.float32), largest)


def carried(codes: Tensor, old: Tensor, scales: Tensor, *, signed: bool) -> Tensor:
    """Resting codes under their blocks' new scales. It works on the codes, since decoded values are inexact."""
    ratios = by_element((old / scales).clamp(max=LARGEST_RATIO), codes)
    magnitudes = (((codes & 0x7F if signed else codes).int() << DROPPED_BITS) + ONE_BITS).view(torch.float32) - 1
    noise = (ratios > 1).int() * ROUNDS_UP
    levels = (((magnitudes * ratios + 1).view(torch.int32) - ONE_BITS + noise) >> DROPPED_BITS).to(torch.uint8)
    return levels | (codes & 0x80) if signed else levels.clamp(min=1)
