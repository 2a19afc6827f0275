"""Counter-based random bits: 32-bit arithmetic, held in Python ints or int64 tensors."""

from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from altopt.kernels.codec import BLOCK_SIZE
from altopt.kernels.records import Record

SEED_RECORD = Record("Seed", "int position step offset")
WEIGHT_ROUNDING, MOMENT_ROUNDING, REFRESH = range(3)
MOMENT_STRIDES = 0x9E37, 0x6A09
"""The golden ratio and √2, in 65536ths."""
_GOLDEN = 0x9E3779B1
_MASK = 0xFFFFFFFF

Bits = TypeVar("Bits", int, Tensor)


class Seed(NamedTuple):
    """What the random bits depend on, so that replicas, shards, backends and resumed runs draw the same."""

    position: int
    """The parameter's index in its optimizer."""
    step: int
    offset: int = 0
    """The row-major index of the job's first element in the whole tensor."""

    def skipping(self, elements: int) -> "Seed":
        return self._replace(offset=self.offset + elements)


def mix_bits(x: Bits) -> Bits:
    """MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B & _MASK
    x = (x ^ (x >> 13)) * 0xC2B2AE35 & _MASK
    return x ^ (x >> 16)


def stream_key(position: int, step: Bits, purpose: int) -> Bits:
    return mix_bits((step + mix_bits((position * 4 + purpose + 1) * _GOLDEN & _MASK)) & _MASK)


def random_bits(like: Tensor, seed: Seed, purpose: int) -> Tensor:
    """32 bits for each element of `like`."""
    elements = torch.arange(seed.offset, seed.offset + like.numel(), device=like.device).view(like.shape)
    return mix_bits((elements * _GOLDEN + stream_key(seed.position, seed.step, purpose)) & _MASK)


def moment_noise(like: Tensor, seed: Seed) -> tuple[Tensor, Tensor]:
    """16 bits for each element of either moment, from one hash for each block.

    Within a block they go round in strides that spread them evenly. Each element still draws uniformly, and afresh at
    each step, which is all that unbiased rounding needs.
    """
    index = torch.arange(like.numel(), device=like.device).view(like.shape)
    blocks = ((seed.offset + index - index % BLOCK_SIZE) & _MASK) // BLOCK_SIZE
    bits = mix_bits((blocks * _GOLDEN + stream_key(seed.position, seed.step, MOMENT_ROUNDING)) & _MASK)
    first, second = (index % BLOCK_SIZE * stride for stride in MOMENT_STRIDES)
    return (first ^ bits) & 0xFFFF, (second ^ (bits >> 16)) & 0xFFFF


def refresh_seed(position: int, step: int, expert: int) -> int:
    """The seed of the `torch.Generator` that one matrix's refresh draws from."""
    return mix_bits(stream_key(position, step, REFRESH) ^ expert)
