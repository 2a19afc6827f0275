"""A small Triton kernel that can be given each hazard that `pending_dots` looks for."""

import triton
import triton.language as tl


@triton.jit
def product_kernel(left, right, out, turns, SUMS_LEFT: tl.constexpr, SCALES_LEFT: tl.constexpr):
    rows, columns = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    tile = rows * 64 + columns
    total, sums = tl.zeros((64, 64), tl.float32), tl.zeros((64,), tl.float32)
    for turn in range(turns):
        a, b = tl.load(left + turn * 4096 + tile), tl.load(right + turn * 4096 + tile)
        if SUMS_LEFT:
            sums += tl.sum(a.to(tl.float32), axis=1)
        if SCALES_LEFT:
            a = (a.to(tl.float32) * turn).to(a.dtype)
        total = tl.dot(a, b, total)
    tl.store(out + tile, total + sums[:, None])
