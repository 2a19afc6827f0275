"""One use's gradient of a weight, in the form in which the backward pass has it."""

from typing import NamedTuple

import torch
from torch import Tensor

_SLAB_VALUES = 1 << 22


class Product(NamedTuple):
    """`downᵀ · across`, each with a row for each token: a linear layer's."""

    down: Tensor
    across: Tensor

    def times(self, columns: Tensor, transposed: bool = False, *, exactly: bool = False) -> Tensor:
        """The result is fp32. The products are in the factors' dtype, or `exactly` in fp32."""
        outer, inner = (self.across, self.down) if transposed else self
        if not exactly or outer.dtype is torch.float32:
            return (outer.mT @ (inner @ columns.to(inner.dtype))).float()
        total, tokens = columns.new_zeros(outer.shape[1], columns.shape[1]), _slab_rows(self.down)
        for outer_slab, inner_slab in zip(outer.split(tokens), inner.split(tokens), strict=True):
            total.addmm_(outer_slab.float().mT, inner_slab.float() @ columns)
        return total

    def rows(self, rows: slice) -> Tensor:
        return (self.down[:, rows].mT @ self.across).float()

    def largest(self) -> Tensor:
        return _largest(self.down) * _largest(self.across)


class Lookup(NamedTuple):
    """The rows of `grads`, added at `ids` in a table of `height` rows: an embedding's."""

    ids: Tensor
    grads: Tensor
    height: int

    def times(self, columns: Tensor, transposed: bool = False, *, exactly: bool = False) -> Tensor:
        grads = self.grads.float()
        return grads.mT @ columns[self.ids] if transposed else _added_at(self.ids, grads @ columns, self.height)

    def rows(self, rows: slice) -> Tensor:
        start, stop, _ = rows.indices(self.height)
        places = (self.ids - start).masked_fill_((self.ids < start) | (self.ids >= stop), stop - start)
        return _added_at(places, self.grads.float(), stop - start + 1)[:-1]

    def largest(self) -> Tensor:
        return _largest(self.grads)


class Whole(NamedTuple):
    """A gradient that something else has formed."""

    matrix: Tensor

    def times(self, columns: Tensor, transposed: bool = False, *, exactly: bool = False) -> Tensor:
        matrix = self.matrix.mT if transposed else self.matrix
        return torch.cat([slab.float() @ columns for slab in matrix.split(_slab_rows(matrix))])

    def rows(self, rows: slice) -> Tensor:
        return self.matrix[rows].to(torch.float32, copy=True, memory_format=torch.contiguous_format)

    def largest(self) -> Tensor:
        return _largest(self.matrix)


Gradient = Product | Lookup | Whole
"""Each gives new fp32 tensors: its product with some columns, some of its rows, and roughly its largest entry."""


def unused(weight: Tensor) -> Gradient:
    return Product(*(torch.empty(0, side, dtype=torch.float32, device=weight.device) for side in weight.shape))


def projected(gradient: Gradient, bases: dict[bool, Tensor]) -> Tensor:
    """`bases` are by side, in the order in which they apply."""
    (left, basis), *second = bases.items()
    values = gradient.times(basis, transposed=left)
    return values.mT @ second[0][1] if second else values


def _added_at(ids: Tensor, rows: Tensor, height: int) -> Tensor:
    """Unlike `index_add_`, this sums in a fixed order on a GPU too."""
    return torch.ops.aten.embedding_dense_backward(rows, ids, height, -1, False)


def _largest(tensor: Tensor) -> Tensor:
    return torch.maximum(tensor.amax(), -tensor.amin()).float() if tensor.numel() else tensor.sum().float()


def _slab_rows(matrix: Tensor) -> int:
    return max(64, _SLAB_VALUES // matrix.shape[1])
