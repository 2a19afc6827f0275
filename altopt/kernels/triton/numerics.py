"""Conversions and products that mean the same on a GPU and in the interpreter, whose bf16 is not to be trusted."""

import torch
import triton
import triton.language as tl

TRITON_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
LARGEST_FLOAT = tl.constexpr(torch.finfo(torch.float32).max)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def widen(values: tl.tensor) -> tl.tensor:
    """Convert fp32, bf16 or fp16 to fp32."""
    if _INTERPRETED and values.dtype == tl.bfloat16:
        wide = (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = values.to(tl.float32)
    return wide


@triton.jit
def carry_to_bfloat16(values: tl.tensor, carry: tl.tensor) -> tl.tensor:
    """Add `carry` to the bits of fp32 `values` and drop their low half. A NaN stays one."""
    bits = tl.where(values == values, values.to(tl.uint32, bitcast=True) + carry, 0x7FC00000)
    return (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def narrow(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round fp32 to the nearest value of `DTYPE`."""
    if _INTERPRETED and tl.bfloat16 == DTYPE:
        rounded = carry_to_bfloat16(values, ((values.to(tl.uint32, bitcast=True) >> 16) & 1) + 0x7FFF)
    else:
        rounded = values.to(DTYPE)
    return rounded


@triton.jit
def is_finite(values: tl.tensor) -> tl.tensor:
    return tl.abs(values) <= LARGEST_FLOAT


@triton.jit
def square_root(values: tl.tensor) -> tl.tensor:
    """`tl.sqrt` of fp32, but right for subnormal values, which a GPU's would take for zero."""
    tiny = values < 1e-30
    root = tl.sqrt(tl.where(tiny, values * 2.0**48, values))
    return tl.where(tiny, root * 2.0**-24, root)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + a·b` on tensor cores, to fp32 accuracy (a bare `tl.dot` would round fp32 inputs to TF32)."""
    if not _INTERPRETED and a.dtype == b.dtype and a.dtype != tl.float32:
        total = tl.dot(a, b, total)
    else:
        total = tl.dot(widen(a), widen(b), total, input_precision="tf32x3")
    return total


@triton.jit
def finished(total: tl.tensor) -> tl.tensor:
    """The result of a `dot`, waited for. Hopper would let the product run on into the loop's next turn."""
    if not _INTERPRETED:
        # Triton waits before any use of the result. It cannot see through this one, and ptxas removes the move.
        total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [total], tl.float32, is_pure=True, pack=1)
    return total
