"""A program takes a run of blocks, which may lie in several rows."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from altopt.kernels.narrow import spec
from altopt.kernels.triton.numerics import narrow, widen

_BLOCKS = 64
_BLOCK, _SMALLEST_SCALE = tl.constexpr(spec.BLOCK), tl.constexpr(spec.SMALLEST_SCALE)


def encode(values: Tensor, codes: spec.Codes) -> None:
    _launch(_encode_kernel, values, codes)


def decode(codes: spec.Codes, gain: float, values: Tensor) -> None:
    _launch(_decode_kernel, values, codes, gain / 127 if codes.bits == 8 else float(gain))


def _launch(kernel: triton.JITFunction, values: Tensor, codes: spec.Codes, *numbers: float) -> None:
    count, sizes = codes.scales.numel(), (codes.scales.shape[1], values.shape[1])
    with torch.cuda.device_of(values):
        arguments = values, *codes, _levels_on(values.device), count, *sizes, *numbers
        kernel[(-(-count // _BLOCKS),)](*arguments, BITS=codes.bits, BLOCKS=_BLOCKS)


@functools.cache
def _levels_on(device: torch.device) -> Tensor:
    return torch.tensor(spec.NF4, dtype=torch.float32, device=device)


@triton.jit
def _places(
    count: tl.tensor, per_row: tl.tensor, width: tl.tensor, BLOCKS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's blocks as a column, and which of them exist; their values' offsets, and which of those exist."""
    blocks = (tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS))[:, None]
    columns = blocks % per_row * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    return blocks, blocks < count, blocks // per_row * width + columns, (blocks < count) & (columns < width)


@triton.jit
def _encode_kernel(
    values: tl.tensor,
    packed: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    count: tl.tensor,
    per_row: tl.tensor,
    width: tl.tensor,
    BITS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    blocks, exist, offsets, inside = _places(count, per_row, width, BLOCKS)
    x = tl.where(inside, widen(tl.load(values + offsets, mask=inside)), 0.0)
    scale = tl.max(tl.abs(x), 1)[:, None]
    tl.store(scales + blocks, narrow(scale, scales.dtype.element_ty), mask=exist)
    shares = x * tl.where(scale < _SMALLEST_SCALE, 0.0, tl.div_rn(1.0, tl.maximum(scale, _SMALLEST_SCALE)))
    if BITS == 8:
        # Beside 1.5·2²³ a float has no fraction, so its low bits hold the nearest integer.
        codes = (127.0 * shares + 12582912.0).to(tl.int32, bitcast=True) & 0xFF
    else:
        nearest = tl.zeros((BLOCKS, _BLOCK), tl.int32)
        for level in tl.static_range(15):
            nearest += (shares > (tl.load(levels + level) + tl.load(levels + level + 1)) * 0.5).to(tl.int32)
        first, second = tl.split(tl.reshape(nearest, (BLOCKS, _BLOCK // 2, 2)))
        codes = first << 4 | second
    size: tl.constexpr = _BLOCK * BITS // 8
    tl.store(packed + blocks * size + tl.arange(0, size)[None, :], codes.to(tl.uint8), mask=exist)


@triton.jit
def _decode_kernel(
    values: tl.tensor,
    packed: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    count: tl.tensor,
    per_row: tl.tensor,
    width: tl.tensor,
    unit: tl.tensor,
    BITS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    blocks, exist, offsets, inside = _places(count, per_row, width, BLOCKS)
    size: tl.constexpr = _BLOCK * BITS // 8
    codes = tl.load(packed + blocks * size + tl.arange(0, size)[None, :], mask=exist, other=0)
    if BITS == 8:
        shares = codes.to(tl.int8, bitcast=True).to(tl.float32)
    else:
        shares = tl.load(levels + tl.interleave(codes >> 4, codes & 15).to(tl.int32))
    scale = widen(tl.load(scales + blocks, mask=exist)) * unit
    tl.store(values + offsets, narrow(shares * scale, values.dtype.element_ty), mask=inside)
