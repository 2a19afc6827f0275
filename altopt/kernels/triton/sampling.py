"""Row norms, the scaled gather, and a product that gathers its rows as it loads them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from altopt.kernels.jobs.sampling import Rows
from altopt.kernels.triton.numerics import LARGEST_FLOAT, dot, narrow, square_root, widen
from altopt.kernels.triton.sampling_draw import draw as draw

_TILE = 4096
_PROGRAMS_TO_FILL = 128  # About one for each multiprocessor of an A100 or H100.
_LEAST_ROWS_IN_A_PART = 256


def row_norms(rows: Rows, norms: Tensor) -> None:
    tile_rows, tile_columns = _tile(rows)
    with torch.cuda.device_of(norms):
        _norms_kernel[(-(-rows.height // tile_rows),)](
            *_operand(rows), norms, rows.height, ROWS=tile_rows, COLUMNS=tile_columns
        )


def gather_rows(rows: Rows, scale: Tensor, out: Tensor) -> None:
    tile_rows, tile_columns = _tile(rows)
    tiles = -(-rows.height // tile_rows) * -(-rows.width // tile_columns)
    with torch.cuda.device_of(out):
        _gather_kernel[(tiles,)](*_operand(rows), scale, out, rows.height, ROWS=tile_rows, COLUMNS=tile_columns)


def gathered_product(left: Rows, right: Rows, scale: Tensor, drawn: Tensor) -> Tensor:
    dtype = left.matrix.dtype
    side, depth = (64, 32) if dtype is torch.float32 else (128, 64)
    tile_left, tile_right = (min(side, _power_of_two(each.width)) for each in (left, right))
    tiles = -(-left.width // tile_left) * -(-right.width // tile_right)
    # A small weight has too few tiles to fill the device, so its rows are split; partial sums keep the order fixed.
    parts = max(1, min(_PROGRAMS_TO_FILL // tiles, left.height // _LEAST_ROWS_IN_A_PART))
    out = (
        scale.new_empty(parts, left.width, right.width) if parts > 1 else left.matrix.new_empty(left.width, right.width)
    )
    with torch.cuda.device_of(out):
        _product_kernel[(tiles, parts)](
            *_operand(left),
            *_operand(right),
            scale,
            drawn,
            out,
            LEFT=tile_left,
            RIGHT=tile_right,
            DEPTH=depth,
            num_warps=8 if tile_left * tile_right > 64 * 64 else 4,
            num_stages=5,  # The indices are fetched a few steps ahead of the rows that they point to.
        )
    return out.sum(0).to(dtype) if parts > 1 else out


def _operand(rows: Rows) -> tuple[Tensor, Tensor | None, int, int]:
    return rows.matrix, rows.chosen, rows.matrix.stride(0), rows.width


def _power_of_two(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


def _tile(rows: Rows) -> tuple[int, int]:
    columns = min(1024, _power_of_two(rows.width))
    return _TILE // columns, columns


@triton.jit
def _starts(matrix: tl.tensor, chosen: tl.tensor, stride: tl.tensor, rows: tl.tensor, present: tl.tensor) -> tl.tensor:
    """A column of pointers to `rows` of `matrix[chosen]`."""
    if chosen is not None:
        rows = tl.load(chosen + rows, mask=present, other=0)
    return matrix + rows.to(tl.int64)[:, None] * stride


@triton.jit(do_not_specialize=["height"])
def _norms_kernel(
    matrix: tl.tensor,
    chosen: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    norms: tl.tensor,
    height: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    present = rows < height
    starts = _starts(matrix, chosen, stride, rows, present)
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    peaks = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, width, COLUMNS):
        columns = (first + tl.arange(0, COLUMNS))[None, :]
        x = widen(tl.load(starts + columns, mask=present[:, None] & (columns < width), other=0.0))
        squares += x * x
        peaks = tl.maximum(peaks, tl.abs(x))
    norm = square_root(tl.sum(squares, 1))
    largest = tl.max(peaks, 1)
    tl.store(norms + rows, tl.where((norm < largest) | (norm > LARGEST_FLOAT), largest, norm), mask=present)


@triton.jit(do_not_specialize=["height"])
def _gather_kernel(
    matrix: tl.tensor,
    chosen: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = (width + COLUMNS - 1) // COLUMNS
    rows = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    columns = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    present = rows < height
    inside = present[:, None] & (columns < width)
    x = widen(tl.load(_starts(matrix, chosen, stride, rows, present) + columns, mask=inside, other=0.0))
    scaled = narrow(x * tl.load(scale + rows, mask=present, other=0.0)[:, None], out.dtype.element_ty)
    tl.store(out + rows.to(tl.int64)[:, None] * width + columns, scaled, mask=inside)


@triton.jit
def _product_kernel(
    left: tl.tensor,
    left_chosen: tl.tensor,
    left_stride: tl.tensor,
    left_width: tl.tensor,
    right: tl.tensor,
    right_chosen: tl.tensor,
    right_stride: tl.tensor,
    right_width: tl.tensor,
    scale: tl.tensor,
    drawn: tl.tensor,
    out: tl.tensor,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    across = (right_width + RIGHT - 1) // RIGHT
    left_columns = tl.program_id(0) // across * LEFT + tl.arange(0, LEFT)
    right_columns = tl.program_id(0) % across * RIGHT + tl.arange(0, RIGHT)
    in_left = left_columns < left_width
    in_right = right_columns < right_width
    part = tl.program_id(1)
    count = tl.load(drawn).to(tl.int32)  # Unused slots cost nothing.
    total = tl.zeros((LEFT, RIGHT), tl.float32)
    for first in range(part * DEPTH, count, tl.num_programs(1) * DEPTH):
        rows = first + tl.arange(0, DEPTH)
        present = rows < count
        a_at = _starts(left, left_chosen, left_stride, rows, present) + left_columns[None, :]
        b_at = _starts(right, right_chosen, right_stride, rows, present) + right_columns[None, :]
        a = tl.load(a_at, mask=present[:, None] & in_left[None, :], other=0.0)
        b = tl.load(b_at, mask=present[:, None] & in_right[None, :], other=0.0)
        # The left factor is the one that tensor cores can take from registers, so it carries the scale.
        scaled = widen(tl.trans(a)) * tl.load(scale + rows, mask=present, other=0.0)[None, :]
        total = dot(narrow(scaled, left.dtype.element_ty), b, total)
    at = out + (part * left_width + left_columns.to(tl.int64))[:, None] * right_width + right_columns[None, :]
    tl.store(at, narrow(total, out.dtype.element_ty), mask=in_left[:, None] & in_right[None, :])
