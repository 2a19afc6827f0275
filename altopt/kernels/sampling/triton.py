"""Row norms and the scaled gather."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from altopt.kernels.sampling.spec import Rows
from altopt.kernels.sampling.triton_draw import draw as draw
from altopt.kernels.triton.numerics import LARGEST_FLOAT, narrow, square_root, widen

_TILE = 4096


def row_norms(rows: Rows, norms: Tensor) -> None:
    tile_rows, tile_columns = _tile(rows)
    tiles = -(-rows.height // tile_rows)
    with torch.cuda.device_of(norms):
        _norms_kernel[(tiles,)](*_operand(rows), norms, rows.height, ROWS=tile_rows, COLUMNS=tile_columns)


def gather_rows(rows: Rows, scale: Tensor | None, out: Tensor) -> None:
    tile_rows, tile_columns = _tile(rows)
    tiles = -(-rows.height // tile_rows) * -(-rows.width // tile_columns)
    with torch.cuda.device_of(out):
        _gather_kernel[(tiles,)](*_operand(rows), scale, out, rows.height, ROWS=tile_rows, COLUMNS=tile_columns)


def _operand(rows: Rows) -> tuple[Tensor, Tensor | None, int, int]:
    return rows.matrix, rows.chosen, rows.matrix.stride(0), rows.width


def _tile(rows: Rows) -> tuple[int, int]:
    columns = min(1024, max(16, 1 << (rows.width - 1).bit_length()))  # Triton needs a power of two.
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
    x = tl.load(_starts(matrix, chosen, stride, rows, present) + columns, mask=inside, other=0.0)
    if scale is not None:
        x = narrow(widen(x) * tl.load(scale + rows, mask=present, other=0.0)[:, None], out.dtype.element_ty)
    tl.store(out + rows.to(tl.int64)[:, None] * width + columns, x, mask=inside)
