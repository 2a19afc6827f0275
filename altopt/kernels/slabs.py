"""Cutting large tensors into slabs, so that the temporaries of torch's operations stay small beside them."""

from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor

from altopt.kernels.codec import BLOCK_SIZE, block_count

_PARTS = 32
_SMALLEST_SLAB = 1 << 18
"""In a slab of fewer elements, the calls would cost more than the memory saved is worth."""


def slab_size(tensors: Iterable[Tensor]) -> int:
    """The number of elements in a slab, which is a fixed share of the largest tensor."""
    return max(_SMALLEST_SLAB, max(tensor.numel() for tensor in tensors) // _PARTS)


def flat_slabs(count: int, size: int) -> list[slice]:
    """Runs of about `size` of `count` elements, in whole blocks of 8-bit moments."""
    size = block_count(size) * BLOCK_SIZE
    return [slice(first, min(first + size, count)) for first in range(0, count, size)]


def matrix_slabs(shape: Sequence[int], size: int) -> Iterator[tuple[slice, slice]]:
    """Cut a stack into runs of whole matrices, or of one's rows. Each has at most `size` elements, or one row."""
    stack, height, width = shape
    rows = max(1, size // max(1, width))
    if rows < height and rows > 128:
        rows -= rows % 128  # Whole tiles for a matrix product, at aligned addresses.
    matrices = max(1, rows // max(1, height))
    for matrix in range(0, stack, matrices):
        for row in range(0, height, rows):
            yield slice(matrix, matrix + matrices), slice(row, row + rows)


def stacked(matrices: Tensor) -> Tensor:
    """A matrix as a stack of one."""
    return matrices if matrices.ndim == 3 else matrices.unsqueeze(0)
