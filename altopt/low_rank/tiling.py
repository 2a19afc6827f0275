"""How processes share a projected weight, and with it the thin tensors: bases, projections and moments.

A thin tensor has a row for each of the weight's rows, or for each of its columns, and no process keeps more than its
share. The cuts of that dimension come first, so a process's rows lie within those of its tile. The cuts of the other
dimension then divide these *inner* rows further, and only along those is anything ever gathered or summed.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from altopt import _compat
from altopt.low_rank.geometry import Bases, Geometry, projected_geometry
from altopt.optim.collectives import gathered
from altopt.optim.shards import Cut, Shard, cuts_by_dimension, is_dtensor
from altopt.optim.slots import Slot


class Share(NamedTuple):
    """A process's part of one thin tensor."""

    height: int
    """That of the whole tensor. For a stack it is the number of experts."""
    outer: Cut
    inner: Cut

    @property
    def cut(self) -> Cut:
        return Cut(self.outer.shards + self.inner.shards)

    @property
    def own(self) -> slice:
        return self.cut.rows(self.height)

    @property
    def tile(self) -> slice:
        """The rows that a product with the weight's tile needs or gives."""
        return self.outer.rows(self.height)

    @property
    def tile_height(self) -> int:
        return self.tile.stop - self.tile.start

    def whole(self, own: Tensor) -> Tensor:
        """Every process must call."""
        return gathered(self.cut, [own], [self.height])[0]


class Tiling(NamedTuple):
    geometry: Geometry
    rows: Cut
    """For a stack, it is the cut of the experts."""
    columns: Cut
    lent: tuple["dist.ProcessGroup", ...] = ()
    """The cuts along these groups are undone in the tile, as FSDP2 does for the layer."""

    @property
    def is_split(self) -> bool:
        return bool(self.rows.shards or self.columns.shards)

    @property
    def thin(self) -> Share:
        """The share of the projection, and of its moments."""
        if len(sides := self.geometry.sides) == 2 and not self.geometry.stack:
            return Share(self.geometry.rank, Cut(), Cut(self.rows.shards + self.columns.shards))
        return self.basis(not sides[0])

    def basis(self, left: bool) -> Share:
        geometry, by_rows = self.geometry, left or bool(self.geometry.stack)
        along, across = (self.rows, self.columns) if by_rows else (self.columns, self.rows)
        outer = tuple(shard for shard in along.shards if shard.group not in self.lent)
        inner = along.shards[len(outer) :] + across.shards
        return Share(geometry.basis_shape(left)[0], Cut(outer), Cut(inner))

    def whole_bases(self, own: Bases) -> Bases:
        return {left: self.basis(left).whole(basis) for left, basis in own.items()}

    def own_bases(self, whole: Bases) -> Bases:
        """They keep none of the whole ones alive."""
        if not self.is_split:
            return whole
        return {left: basis[self.basis(left).own].clone() for left, basis in whole.items()}

    def tile_bases(self, whole: Bases) -> Bases:
        return {left: basis[self.basis(left).tile] for left, basis in whole.items()}

    @property
    def tile_shape(self) -> tuple[int, ...]:
        """As a matrix, or a stack of them."""
        if self.geometry.stack:
            return self.thin.tile_height, self.geometry.height, self.geometry.width
        return self.basis(True).tile_height, self.basis(False).tile_height

    @property
    def tile_groups(self) -> list["dist.ProcessGroup"]:
        """The processes along these have other tiles of one gradient."""
        return [group for group in self.thin.cut.groups if group not in self.lent]


def tiling_of(slot: Slot) -> Tiling:
    """Raises `ValueError` for a split that a projection cannot follow."""
    return tiling_in(projected_geometry(slot), slot.param, slot.name)


def tiling_in(geometry: Geometry, param: Any, name: str, lent: Sequence["dist.ProcessGroup"] = ()) -> Tiling:
    cuts: dict[int, tuple[Shard, ...]] = cuts_by_dimension(param, name)
    if not cuts.keys() <= ({0, 1} if param.ndim == 2 else {0}):
        whole = (
            "each expert's matrix must be whole on one process" if geometry.stack else "it can be split only by outputs"
        )
        raise ValueError(f"{name} is placed as {param.placements}, but to be projected, {whole}")
    return Tiling(geometry, Cut(cuts.get(0, ())), Cut(cuts.get(1, ())), tuple(lent))


def data_groups_of(param: Any, owners: Sequence[Any]) -> list["dist.ProcessGroup"]:
    """The groups of FSDP2's axes, which come first in a mesh: that of its replicas, if any, and of its shards."""
    if not (is_dtensor(param) and any(map(_compat.is_managed_by_fsdp, owners))):
        return []
    count = 2 if param.placements[0].is_replicate() else 1
    return [param.device_mesh.get_group(axis) for axis in range(min(count, param.device_mesh.ndim))]
