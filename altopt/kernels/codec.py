"""8-bit moments. This is the oracle, and csrc/common/codec.h follows it.

Each block of values is scaled so that its largest magnitude lands on the top code. The code of a scaled `x` is the
exponent and the top four mantissa bits of the float `1 + |x|`, less those of 1. So code 0 is the value 0, codes are
evenly spaced near it, and further out each is 3 to 6% above the one before. A signed code has the sign in its top bit.
"""

import torch
from torch import Tensor

BLOCK_SIZE = 256
TOP = {True: 247.0, False: 63487.0}
"""The scaled value of the top code, for a signed moment and an unsigned one."""
SMALLEST_ABSMAX = 2.0**-110
"""This floor keeps the factor that scales a block finite."""
ONE_BITS = 0x3F800000
DROPPED_BITS = 19
NEAREST = 0x8000
"""The noise that rounds to the nearest code."""


def block_count(size: int, block: int = BLOCK_SIZE) -> int:
    return -(-size // block)


def decode(codes: Tensor, absmax: Tensor, *, signed: bool) -> Tensor:
    levels = (codes & 0x7F if signed else codes).int()
    magnitudes = ((levels << DROPPED_BITS) + ONE_BITS).view(torch.float32) - 1
    values = magnitudes / TOP[signed] * by_element(absmax, codes)
    return torch.where(codes > 0x7F, -values, values) if signed else values


def encode(
    values: Tensor, noise: Tensor | int = NEAREST, absmax: Tensor | None = None, *, signed: bool
) -> tuple[Tensor, Tensor]:
    """The codes, and each block's absolute maximum unless that is given. 16 uniform bits of `noise` leave no bias."""
    absmax = absmax_of(values, absmax)
    scaled = values.abs() / by_element(absmax, values) * TOP[signed]
    levels = ((1 + scaled).view(torch.int32) - ONE_BITS + (noise << DROPPED_BITS - 16)) >> DROPPED_BITS
    if signed:
        return (levels + 0x80 * (values < 0)).to(torch.uint8), absmax
    # A positive second moment never becomes zero: its weight would jump by hundreds of learning rates.
    return torch.maximum(levels, values > 0).to(torch.uint8), absmax


def absmax_of(values: Tensor, given: Tensor | None = None, block: int = BLOCK_SIZE) -> Tensor:
    return (in_blocks(values, block).abs().amax(dim=1) if given is None else given).clamp(min=SMALLEST_ABSMAX)


def in_blocks(values: Tensor, block: int = BLOCK_SIZE) -> Tensor:
    """A matrix with one block of the values in each row. The last row is padded with zeros."""
    return torch.nn.functional.pad(values.flatten(), (0, -values.numel() % block)).view(-1, block)


def by_element(absmax: Tensor, like: Tensor, block: int = BLOCK_SIZE) -> Tensor:
    return absmax.repeat_interleave(block)[: like.numel()].view(like.shape)
