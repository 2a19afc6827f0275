"""4-bit moments. This is the oracle.

A code is a whole number from −7 to 7, in two's complement, and means that many sevenths of its block's absolute
maximum. A byte holds two neighbours, the first in its low half.
"""

import torch
from torch import Tensor

from altopt.kernels.codec import NEAREST, absmax_of, by_element

BLOCK_SIZE = 64
TOP = 7


def decode(codes: Tensor, absmax: Tensor) -> Tensor:
    """The codes are flat, and so is the result. `encode` takes flat values too."""
    levels = (torch.stack([codes & 15, codes >> 4], dim=1).flatten() ^ 8).float() - 8
    return levels * by_element(absmax * (1 / TOP), levels, BLOCK_SIZE)


def encode(values: Tensor, noise: Tensor | int = NEAREST, absmax: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The codes, and each block's absolute maximum unless that is given. 16 uniform bits of `noise` leave no bias."""
    absmax = absmax_of(values, absmax, BLOCK_SIZE)
    magnitudes = (values.abs() * by_element(TOP / absmax, values, BLOCK_SIZE) + noise / 65536).floor().clamp(max=TOP)
    levels = torch.where(values < 0, 16 - magnitudes, magnitudes).to(torch.uint8) & 15
    return levels[::2] | levels[1::2] << 4, absmax
