"""The Adam update and the move of a weight, on fp32 tiles."""

import triton
import triton.language as tl

from altopt.kernels.triton.numerics import LARGEST_FLOAT, carry_to_bfloat16, narrow, square_root
from altopt.kernels.triton.random import random_bits
from altopt.kernels.triton.records import read_double, read_float


@triton.jit
def read_coefficients(coefficients: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """`1 − beta1`, `1 − beta2`, `eps` and `correction`, from the four doubles of `Coefficients`."""
    gain1 = (1.0 - read_double(coefficients)).to(tl.float32)
    gain2 = (1.0 - read_double(coefficients + 1)).to(tl.float32)
    return gain1, gain2, read_float(coefficients + 2), read_float(coefficients + 3)


@triton.jit
def adam_direction(
    grad: tl.tensor,
    m: tl.tensor,
    v: tl.tensor,
    gain1: tl.tensor,
    gain2: tl.tensor,
    eps: tl.tensor,
    correction: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The direction, the new moments, and which entries were usable; the others keep their moments and give zero."""
    square = grad * grad
    usable = square <= LARGEST_FLOAT
    m = tl.where(usable, m + gain1 * (grad - m), m)
    v = tl.where(usable, v + gain2 * (square - v), v)
    denominator = square_root(v) + eps
    return tl.where(usable & (denominator > 0), correction * m / denominator, 0.0), m, v, usable


@triton.jit
def moved_weight(
    weight: tl.tensor,
    direction: tl.tensor,
    lr: tl.tensor,
    keep: tl.tensor,
    key: tl.tensor,
    elements: tl.tensor,
    DTYPE: tl.constexpr,
    STOCHASTIC: tl.constexpr,
) -> tl.tensor:
    """`(weight − lr·direction)·keep` as `DTYPE`. `key` and `elements` are those of `random_bits`."""
    moved = (weight - lr * direction) * keep
    if STOCHASTIC and tl.bfloat16 == DTYPE:
        rounded = carry_to_bfloat16(moved, random_bits(key, elements) & 0xFFFF)
    elif tl.float16 == DTYPE:
        sign = moved.to(tl.uint32, bitcast=True) >> 31 << 31
        magnitude = tl.where(tl.abs(moved) > 65504.0, 65504.0, tl.abs(moved))
        if STOCHASTIC:
            lift = tl.where(magnitude < 2.0**-14, 2.0**-14, 0.0)
            bits = (magnitude + lift).to(tl.uint32, bitcast=True) + (random_bits(key, elements) & 0x1FFF)
            magnitude = tl.where(moved == moved, (bits >> 13 << 13).to(tl.float32, bitcast=True) - lift, moved)
        rounded = (magnitude.to(tl.uint32, bitcast=True) | sign).to(tl.float32, bitcast=True).to(tl.float16)
    else:
        rounded = narrow(moved, DTYPE)
    return rounded
