"""8-bit moments; `kernels/codec.py` is the oracle. A tile holds one block in each row."""

import triton
import triton.language as tl

from altopt.kernels import codec as oracle
from altopt.kernels.random import MOMENT_STRIDES
from altopt.kernels.triton.random import random_bits

BLOCK = tl.constexpr(oracle.BLOCK_SIZE)
_SIGNED_TOP, _UNSIGNED_TOP = tl.constexpr(oracle.TOP[True]), tl.constexpr(oracle.TOP[False])
_SIGNED_STRIDE, _UNSIGNED_STRIDE = map(tl.constexpr, MOMENT_STRIDES)
_SMALLEST_ABSMAX = tl.constexpr(oracle.SMALLEST_ABSMAX)
_ONE_BITS, _DROPPED_BITS = tl.constexpr(oracle.ONE_BITS), tl.constexpr(oracle.DROPPED_BITS)


@triton.jit
def absmax_of(values: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.max(tl.abs(values), axis=1, keep_dims=True), _SMALLEST_ABSMAX)


@triton.jit
def decode(codes: tl.tensor, absmax: tl.tensor, SIGNED: tl.constexpr) -> tl.tensor:
    wide = codes.to(tl.int8, bitcast=True).to(tl.int32) if SIGNED else codes.to(tl.int32)
    bits = ((wide & 0x7F if SIGNED else wide) << _DROPPED_BITS) + _ONE_BITS
    values = (bits.to(tl.float32, bitcast=True) - 1.0) * (absmax * (1 / (_SIGNED_TOP if SIGNED else _UNSIGNED_TOP)))
    if SIGNED:
        values = (values.to(tl.int32, bitcast=True) | (wide >> 31 << 31)).to(tl.float32, bitcast=True)
    return values


@triton.jit
def encode(
    values: tl.tensor, key: tl.tensor, block_starts: tl.tensor, SIGNED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The codes, rounded stochastically, and each row's absolute maximum. `block_starts` count in the whole tensor."""
    absmax = absmax_of(values)
    return encode_under(absmax, values, key, block_starts, SIGNED), absmax


@triton.jit
def encode_under(
    absmax: tl.tensor, values: tl.tensor, key: tl.tensor, block_starts: tl.tensor, SIGNED: tl.constexpr
) -> tl.tensor:
    scaled = tl.abs(values) * ((_SIGNED_TOP if SIGNED else _UNSIGNED_TOP) / absmax)
    bits = random_bits(key, block_starts >> 8)
    pattern = tl.arange(0, BLOCK)[None, :] * (_SIGNED_STRIDE if SIGNED else _UNSIGNED_STRIDE) & 0xFFFF
    noise = (pattern << 3) ^ ((bits & 0xFFFF if SIGNED else bits >> 16) << 3).to(tl.int32)
    levels = ((scaled + 1.0).to(tl.int32, bitcast=True) + noise - _ONE_BITS) >> _DROPPED_BITS
    if SIGNED:
        codes = levels | (values.to(tl.int32, bitcast=True) >> 24 & 0x80)
    else:  # A positive second moment never becomes zero.
        codes = tl.maximum(levels, tl.minimum(values.to(tl.int32, bitcast=True), 1))
    return codes.to(tl.uint8)
