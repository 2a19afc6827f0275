"""Counter-based random bits; `kernels/random.py` is the oracle."""

import triton
import triton.language as tl

from altopt.kernels import random as oracle

WEIGHT_ROUNDING = tl.constexpr(oracle.WEIGHT_ROUNDING)
MOMENT_ROUNDING = tl.constexpr(oracle.MOMENT_ROUNDING)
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
