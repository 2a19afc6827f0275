"""Counter-based random bits; `reference/random.py` is the oracle."""

import triton
import triton.language as tl

from altopt.kernels.reference import random as oracle

WEIGHT_ROUNDING = tl.constexpr(oracle.WEIGHT_ROUNDING)
MOMENT_ROUNDING = tl.constexpr(oracle.MOMENT_ROUNDING)
_FIRST_STRIDE, _SECOND_STRIDE = map(tl.constexpr, oracle.MOMENT_STRIDES)
_GOLDEN = tl.constexpr(0x9E3779B1)


@triton.jit
def mix_bits(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def stream_key(position: tl.tensor, step: tl.tensor, PURPOSE: tl.constexpr) -> tl.tensor:
    return mix_bits(mix_bits((position.to(tl.uint32) * 4 + (PURPOSE + 1)) * _GOLDEN) + step.to(tl.uint32))


@triton.jit
def random_bits(key: tl.tensor, elements: tl.tensor) -> tl.tensor:
    """32 bits for each of `elements`, the row-major indices in the whole tensor."""
    return mix_bits(elements.to(tl.uint32) * _GOLDEN + key)


@triton.jit
def moment_noise(key: tl.tensor, block_starts: tl.tensor, elements: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """16 bits for either moment of `elements`, which hold a block of 256 in each row. Both are uint32."""
    bits = random_bits(key, block_starts >> 8)
    return (elements * _FIRST_STRIDE + bits) & 0xFFFF, (elements * _SECOND_STRIDE + (bits >> 16)) & 0xFFFF
