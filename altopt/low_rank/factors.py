"""One use's gradient of a weight, in the form in which the backward pass has it, and its projection."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from altopt.kernels.grouped import runs_of, summed_by_expert, times_own_matrix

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

    @staticmethod
    def in_subspace(values: Tensor, bases: dict[bool, Tensor]) -> "Product":
        """The matrix that has this projection."""
        if True not in bases:
            return Product(values.mT, bases[False].mT)
        return Product(bases[True].mT, (bases[False] @ values if False in bases else values).mT)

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


class Grouped(NamedTuple):
    """The gradient of a stack of experts: a `Product` for each run of rows. `times` takes a stack of columns."""

    down: Tensor
    across: Tensor
    ends: Tensor

    def times(self, columns: Tensor, transposed: bool = False, *, exactly: bool = False) -> Tensor:
        outer, inner = (self[1], self[0]) if transposed else self[:2]
        return summed_by_expert(outer, times_own_matrix(inner, columns.to(inner), self.ends), self.ends).to(columns)

    def rows(self, rows: slice) -> Tensor:
        return summed_by_expert(*self)[rows].float()


def by_expert(gradient: Any) -> dict[int, Product | Whole]:
    """The gradients of a stack's experts that have one. This waits for the device."""
    if isinstance(gradient, Grouped):
        runs = runs_of(gradient.ends).items()
        return {expert: Product(gradient.down[run], gradient.across[run]) for expert, run in runs}
    return {expert: Whole(gradient.matrix[expert]) for expert in gradient.matrix.any((1, 2)).nonzero()[:, 0].tolist()}


class Placed(NamedTuple):
    """One tile's gradient, as a matrix of the whole weight's `shape` that is zero elsewhere."""

    gradient: Gradient
    place: tuple[slice, slice]
    shape: tuple[int, int]

    def times(self, columns: Tensor, transposed: bool = False, *, exactly: bool = False) -> Tensor:
        result, own = columns.new_zeros(self.shape[transposed], columns.shape[1]), columns[self.place[not transposed]]
        result[self.place[transposed]] = self.gradient.times(own, transposed, exactly=exactly)
        return result

    def rows(self, rows: slice) -> Tensor:
        (start, stop, _), tile = rows.indices(self.shape[0]), self.place[0]
        first, last = (min(max(end, tile.start), tile.stop) for end in (start, stop))
        own = self.gradient.rows(slice(first - tile.start, last - tile.start))
        result = own.new_zeros(stop - start, self.shape[1])
        result[first - start :][: len(own), self.place[1]] = own
        return result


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
