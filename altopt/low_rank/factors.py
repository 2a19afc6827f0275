"""One use's gradient of a weight, in the form in which the backward pass has it, and its projection."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

_SLAB_VALUES = 1 << 22


class Gradient(Protocol):
    """Each method gives a new fp32 tensor."""

    def times(self, columns: Tensor, transposed: bool = False, *, exactly: bool = False) -> Tensor:
        """The product, on the columns' device. Without `exactly`, it may be taken in a narrower dtype."""

    def rows(self, rows: slice) -> Tensor: ...


class Product(NamedTuple):
    """A linear layer's gradient, `downᵀ · across`. Each factor has a row for each token."""

    down: Tensor
    across: Tensor

    def times(self, columns: Tensor, transposed: bool = False, *, exactly: bool = False) -> Tensor:
        outer, inner = (self[1], self[0]) if transposed else self
        if outer.dtype is torch.float32 and outer.is_cpu is columns.is_cpu:  # Even a cast that does nothing takes time.
            return outer.t().mm(inner.mm(columns))
        if not exactly:
            return outer.t().mm(inner.mm(columns.to(inner))).to(columns)
        total, tokens = columns.new_zeros(outer.shape[1], columns.shape[1]), _slab_rows(self.down)
        for outer_slab, inner_slab in zip(outer.split(tokens), inner.split(tokens), strict=True):
            total.addmm_(outer_slab.float().mT, inner_slab.float() @ columns)
        return total

    def rows(self, rows: slice) -> Tensor:
        return (self.down[:, rows].mT @ self.across).float()


class Lookup(NamedTuple):
    """An embedding's gradient: the rows of `grads`, added at `ids` in a table of `height` rows."""

    ids: Tensor
    grads: Tensor
    height: int

    def times(self, columns: Tensor, transposed: bool = False, *, exactly: bool = False) -> Tensor:
        grads, near = self.grads.float(), columns.to(self.grads.device)
        return (grads.mT @ near[self.ids] if transposed else _added_at(self.ids, grads @ near, self.height)).to(columns)

    def rows(self, rows: slice) -> Tensor:
        start, stop, _ = rows.indices(self.height)
        places = (self.ids - start).masked_fill_((self.ids < start) | (self.ids >= stop), stop - start)
        return _added_at(places, self.grads.float(), stop - start + 1)[:-1]


class Whole(NamedTuple):
    """A gradient that something else has formed. `times` also takes a stack of them."""

    matrix: Tensor

    def times(self, columns: Tensor, transposed: bool = False, *, exactly: bool = False) -> Tensor:
        matrix, near = self.matrix.mT if transposed else self.matrix, columns.to(self.matrix.device)
        if matrix.dtype is torch.float32:
            return (matrix @ near).to(columns)
        return torch.cat([slab.float() @ near for slab in matrix.split(_slab_rows(matrix), -2)], -2).to(columns)

    def rows(self, rows: slice) -> Tensor:
        return self.matrix[rows].to(torch.float32, copy=True, memory_format=torch.contiguous_format)


class Sum(NamedTuple):
    """Several uses of one weight."""

    terms: Sequence[Gradient]

    def times(self, columns: Tensor, transposed: bool = False, *, exactly: bool = False) -> Tensor:
        return reduce(Tensor.add_, (term.times(columns, transposed, exactly=exactly) for term in self.terms))

    def rows(self, rows: slice) -> Tensor:
        return reduce(Tensor.add_, (term.rows(rows) for term in self.terms))


def projected(gradient: Gradient, bases: dict[bool, Tensor]) -> Tensor:
    """Every projection that is taken before the step is taken here."""
    if len(bases) == 2:
        return gradient.times(bases[False]).mT @ bases[True]
    return gradient.times(bases[True], True) if True in bases else gradient.times(bases[False])


def _added_at(ids: Tensor, rows: Tensor, height: int) -> Tensor:
    """Unlike `index_add_`, this sums in a fixed order on a GPU too."""
    return torch.ops.aten.embedding_dense_backward(rows, ids, height, -1, False)


def _slab_rows(matrix: Tensor) -> int:
    return max(64, _SLAB_VALUES // max(1, matrix.shape[:-2].numel() * matrix.shape[-1]))
