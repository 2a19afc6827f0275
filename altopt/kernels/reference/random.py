"""Counter-based random bits: 32-bit arithmetic, held in Python ints or int64 tensors."""

from typing import TypeVar

import torch
from torch import Tensor

from altopt.kernels.jobs.adam import BLOCK_SIZE
from altopt.kernels.jobs.rules import Origin

WEIGHT_ROUNDING, MOMENT_ROUNDING, REFRESH = range(3)
MOMENT_STRIDES = 0x9E37, 0x6A09
"""The golden ratio and √2, in 65536ths."""
_GOLDEN = 0x9E3779B1
_MASK = 0xFFFFFFFF

Word = TypeVar("Word", int, Tensor)


def mix_bits(x: Word) -> Word:
    """MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B & _MASK
    x = (x ^ (x >> 13)) * 0xC2B2AE35 & _MASK
    return x ^ (x >> 16)


def stream_key(position: int, step: Word, purpose: int) -> Word:
    return mix_bits((step + mix_bits((position * 4 + purpose + 1) * _GOLDEN & _MASK)) & _MASK)


def random_bits(like: Tensor, origin: Origin, purpose: int) -> Tensor:
    """32 bits for each element of `like`."""
    elements = torch.arange(origin.offset, origin.offset + like.numel(), device=like.device).view(like.shape)
    return mix_bits((elements * _GOLDEN + stream_key(origin.position, origin.step, purpose)) & _MASK)


def moment_noise(like: Tensor, origin: Origin) -> tuple[Tensor, Tensor]:
    """16 bits for each element of either moment, from one hash for each block.

    Within a block they go round in strides that spread them evenly. Each element still draws uniformly, and afresh at
    each step, which is all that unbiased rounding needs.
    """
    index = torch.arange(like.numel(), device=like.device).view(like.shape)
    blocks = ((origin.offset + index - index % BLOCK_SIZE) & _MASK) // BLOCK_SIZE
    bits = mix_bits((blocks * _GOLDEN + stream_key(origin.position, origin.step, MOMENT_ROUNDING)) & _MASK)
    first, second = ((origin.offset + index) * stride for stride in MOMENT_STRIDES)
    return (first + bits) & 0xFFFF, (second + (bits >> 16)) & 0xFFFF
