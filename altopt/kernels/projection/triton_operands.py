"""The operands of GaLore's products: how the large ones lie in memory, and the small ones made fit for tensor cores."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from altopt.kernels.operands import address
from altopt.kernels.plan import Plan
from altopt.kernels.projection.spec import MATRICES_RECORD
from altopt.kernels.records import Record
from altopt.kernels.triton.numerics import narrow
from altopt.kernels.triton.records import Launches, fields, locate, read_multiple, read_pointer

STRIDED, CONTIGUOUS, WIDE = range(3)
"""What a kernel may assume of a matrix's lines: nothing, unit stride, or whole aligned runs of 8 elements too."""
_STRIDED, _WIDE = tl.constexpr(STRIDED), tl.constexpr(WIDE)
_WIDE_STRIDE_LIMIT = 2**31 // 128
"""Below this stride, offsets within a tile of 128 lines fit 32 bits."""

_STACK, _DOWN, _ACROSS = fields(MATRICES_RECORD, "stack_stride row_stride column_stride")
_PACK_RECORD = Record("PackRecord", "pointer source target; int rows rank")
_SOURCE, _TARGET, _ROWS, _RANK = fields(_PACK_RECORD, "source target rows rank")
_PACKED_ROWS = 64


def layout_of(matrix: Tensor) -> tuple[bool, int]:
    """Whether a matrix's lines in memory are its columns, and what access they allow."""
    shape, (*outer, down, across) = matrix.shape, matrix.stride()
    flipped = down < across
    line, step, length = (across, down, shape[-2]) if flipped else (down, across, shape[-1])
    if step != 1:
        return flipped, STRIDED
    wide = address(matrix) % 16 == 0 and (line | length | sum(outer)) % 8 == 0 and line < _WIDE_STRIDE_LIMIT
    return flipped, WIDE if wide else CONTIGUOUS


def is_hopper(device: torch.device) -> bool:
    """Hopper's tensor cores read shared memory, so large tiles fit few registers."""
    return _generation(device) == 9


@functools.cache
def _generation(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 9  # The interpreter plays an H100.


def input_dtype(dtype: torch.dtype) -> torch.dtype:
    """Products take bf16 inputs only beside a bf16 matrix."""
    return torch.bfloat16 if dtype is torch.bfloat16 else torch.float32


def packed(plan: Plan, launches: Launches, factor: Tensor, matrix: Tensor) -> int:
    """The address of an fp32 factor in the dtype that suits `matrix`, in aligned rows of `pitch(rank)`.

    Converting once lets the products copy their operands straight to shared memory, at half the traffic.
    """
    rank, dtype = factor.shape[-1], input_dtype(matrix.dtype)
    if dtype is torch.float32 and rank % 8 == 0 and address(factor) % 16 == 0:
        return address(factor)
    rows = factor.numel() // rank
    copy = address(plan.scratch((rows, -(-rank // 8) * 8), dtype))
    row, programs = (address(factor), copy, rows, rank), -(-rows // _PACKED_ROWS)
    launches.add(_pack_kernel, _PACK_RECORD, row, programs, DTYPE=dtype, ROWS=_PACKED_ROWS)
    return copy


@triton.jit
def pitch(rank: tl.tensor) -> tl.tensor:
    return (rank + 7) // 8 * 8


@triton.jit
def _pack_kernel(table: tl.tensor, DTYPE: tl.constexpr, ROWS: tl.constexpr) -> None:
    record, program = locate(table)
    rank = tl.load(record + _RANK).to(tl.int32)
    width = pitch(rank)
    source = read_pointer(record + _SOURCE, tl.float32) + program * ROWS * rank
    target = read_pointer(record + _TARGET, DTYPE, True) + program * ROWS * width
    rows = tl.arange(0, ROWS)[:, None]
    inside = rows < tl.load(record + _ROWS) - program * ROWS
    for first in range(0, rank, 64):
        columns = first + tl.arange(0, 64)[None, :]
        values = tl.load(source + rows * rank + columns, inside & (columns < rank), 0.0)
        tl.store(target + rows * width + columns, narrow(values, DTYPE), inside & (columns < width))


@triton.jit
def read_matrix(
    matrices: tl.tensor, index: tl.tensor, DTYPE: tl.constexpr, TRANSPOSED: tl.constexpr, ACCESS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The start and strides of one matrix of a `Matrices` record. With `TRANSPOSED`, its lines are its columns."""
    first = read_pointer(matrices, DTYPE, ACCESS == _WIDE) + index * read_length(matrices + _STACK, ACCESS)
    line = read_length(matrices + (_ACROSS if TRANSPOSED else _DOWN), ACCESS)
    step = tl.load(matrices + (_DOWN if TRANSPOSED else _ACROSS)) if ACCESS == _STRIDED else tl.full((), 1, tl.int64)
    return first, step if TRANSPOSED else line, line if TRANSPOSED else step


@triton.jit
def tile_offsets(
    row: tl.tensor, column: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor, ACCESS: tl.constexpr
) -> tl.tensor:
    """The offsets from a tile's corner. They have 32 bits where those are enough, which saves registers."""
    INDEX: tl.constexpr = tl.int32 if ACCESS == _WIDE else tl.int64
    return row * row_stride.to(INDEX) + column * column_stride.to(INDEX)


@triton.jit
def read_length(field: tl.tensor, ACCESS: tl.constexpr) -> tl.tensor:
    """The length of a line, or a stride between lines."""
    return read_multiple(field, 8 if ACCESS == _WIDE else 1)


@triton.jit
def at_most(count: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """What is left of an int64 `count` within a tile, as int32, so that masks are cheap."""
    return tl.minimum(count, LIMIT).to(tl.int32)
