"""The 8-bit code maps, by the arithmetic that csrc/common/codec.h explains. A tile holds one block in each row."""

import torch
import triton
import triton.language as tl

from altopt.kernels.reference.codec import SIGNED_ZERO

_ZERO = tl.constexpr(SIGNED_ZERO)
_SMALLEST_NORMAL = tl.constexpr(torch.finfo(torch.float32).tiny)


@triton.jit
def decode(codes: tl.tensor, absmax: tl.tensor, SIGNED: tl.constexpr) -> tl.tensor:
    level = codes.to(tl.int32)
    if SIGNED:
        level = tl.abs(level - _ZERO)
    # As a float, the exponent tells the decade and the mantissa the place in it.
    bits = (level.to(tl.float32) + (0.5 if SIGNED else 1.5)).to(tl.int32, bitcast=True)
    down = (133 if SIGNED else 134) - (bits >> 23)
    place = ((bits & 0x7FFFFF) | 0x3F800000).to(tl.float32, bitcast=True) - 1.0
    value = 0.1 + 0.9 * place
    value = tl.where((down & 4) != 0, value * 1e-4, value)
    value = tl.where((down & 2) != 0, value * 1e-2, value)
    value = tl.where((down & 1) != 0, value * 1e-1, value)
    value = tl.where(level == 0, 0.0, tl.where(codes == 255, 1.0, value))
    if SIGNED:
        value = tl.where(codes < _ZERO, -value, value)
    return value * absmax


@triton.jit
def encode(values: tl.tensor, sixteen_bits: tl.tensor, SIGNED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The codes, rounded stochastically, and each row's absolute maximum."""
    TOP_CELLS: tl.constexpr = 64.0 if SIGNED else 128.0
    LOWEST: tl.constexpr = 5.5e-7 if SIGNED else 3.25e-7
    absmax = tl.maximum(tl.max(tl.abs(values), axis=1, keep_dims=True), _SMALLEST_NORMAL)
    magnitude = tl.abs(values) * (1.0 / absmax)

    small = magnitude < 1e-4
    scaled, cells = tl.where(small, magnitude * 1e4, magnitude), tl.where(small, TOP_CELLS / 16, TOP_CELLS)
    small = scaled < 1e-2
    scaled, cells = tl.where(small, scaled * 1e2, scaled), tl.where(small, cells * 0.25, cells)
    small = scaled < 1e-1
    scaled, cells = tl.where(small, scaled * 1e1, scaled), tl.where(small, cells * 0.5, cells)

    cell = cells * (scaled - 0.1) * (1 / 0.9) - 0.5
    inside = tl.minimum(tl.maximum(cell, 0.0), cells - 1.0)
    slope = tl.where(cell < 0, 1 / 0.6, tl.where(cells == TOP_CELLS, 2.0, 1 / 3))
    exact = (cells if SIGNED else cells - 1.0) + inside + (cell - inside) * slope
    exact = tl.where(magnitude < LOWEST, magnitude * (1 / LOWEST), exact)
    level = (exact + (sixteen_bits.to(tl.float32) + 0.5) * (1 / 65536)).to(tl.int32)
    if SIGNED:
        codes = tl.maximum(_ZERO + tl.where(values > 0, level, -level), 0)
    else:  # A positive second moment never becomes zero.
        codes = tl.maximum(level, (values > 0).to(tl.int32))
    return tl.minimum(codes, 255).to(tl.uint8), absmax
