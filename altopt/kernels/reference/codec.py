"""8-bit moments: a byte indexes the dynamic code map, times the absolute maximum of its block."""

import functools

import torch
from torch import Tensor

from altopt.kernels.jobs.adam import BLOCK_SIZE

SIGNED_ZERO = 127
"""The code of zero in the signed map; in the unsigned one it is 0."""


@functools.cache
def code_map(signed: bool, device: torch.device) -> Tensor:
    """The 256 values, ascending: 0, 1, and seven decades that each hold twice as many as the one below.

    A decade's values are the midpoints of equal cells. The signed map has their negatives too, but not −1.
    """
    magnitudes = []
    for decade in range(7):
        cells = 2**decade if signed else 2 ** (decade + 1)
        magnitudes += [10.0 ** (decade - 6) * (0.1 + 0.9 * (cell + 0.5) / cells) for cell in range(cells)]
    negatives = [-magnitude for magnitude in reversed(magnitudes)] if signed else []
    return torch.tensor([*negatives, 0.0, *magnitudes, 1.0], dtype=torch.float32, device=device)


def decode(codes: Tensor, absmax: Tensor, *, signed: bool) -> Tensor:
    return code_map(signed, codes.device)[codes.int()] * _by_element(absmax, codes)


def encode(values: Tensor, noise: Tensor | float = 0.5, *, signed: bool) -> tuple[Tensor, Tensor]:
    """The codes and each block's absolute maximum. `noise` in [0, 1) picks a neighbour; 0.5 picks the nearest."""
    blocks = torch.nn.functional.pad(values.flatten(), (0, -values.numel() % BLOCK_SIZE)).view(-1, BLOCK_SIZE)
    # The floor keeps the reciprocal finite.
    absmax = blocks.abs().amax(dim=1).clamp(min=torch.finfo(torch.float32).tiny)
    return encode_scaled(values / _by_element(absmax, values), noise, signed=signed, positive=values > 0), absmax


def encode_scaled(scaled: Tensor, noise: Tensor | float, *, signed: bool, positive: Tensor) -> Tensor:
    """The codes of values already divided by their absolute maximum."""
    levels = code_map(signed, scaled.device)[SIGNED_ZERO if signed else 0 :]
    magnitude = scaled.abs().contiguous()
    below = (torch.searchsorted(levels, magnitude, right=True) - 1).clamp(max=len(levels) - 2)
    share = (magnitude - levels[below]) / (levels[below + 1] - levels[below])
    level = below + (share + noise >= 1)
    if signed:
        return (SIGNED_ZERO + torch.where(positive, level, -level)).clamp(min=0).to(torch.uint8)
    # A positive second moment never becomes zero: its weight would jump by hundreds of learning rates.
    return torch.maximum(level, positive).to(torch.uint8)


def _by_element(absmax: Tensor, like: Tensor) -> Tensor:
    return absmax.repeat_interleave(BLOCK_SIZE)[: like.numel()].view(like.shape)
