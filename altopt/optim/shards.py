"""Parameters that are split between processes. Kernels and live state only ever see the local part."""

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from altopt import _compat
from altopt.kernels.tensors import PLAIN_TYPES


class Shard(NamedTuple):
    """This process's share of a tensor whose first dimension is split as `torch.chunk` would."""

    group: "dist.ProcessGroup"
    rank: int
    world: int

    def chunk(self, rows: int) -> int:
        """The rows of a full share; the last shares may be shorter, or empty."""
        return -(-rows // self.world)

    def rows(self, rows: int) -> slice:
        chunk = self.chunk(rows)
        return slice(min(rows, self.rank * chunk), min(rows, (self.rank + 1) * chunk))

    @property
    def groups(self) -> list["dist.ProcessGroup"]:
        return [self.group]


class Cut(NamedTuple):
    """This process's share of a first dimension that is split several times, each time within the last share."""

    shards: tuple[Shard, ...] = ()

    def chunk(self, rows: int) -> int:
        """The most rows that any process has."""
        for shard in self.shards:
            rows = shard.chunk(rows)
        return rows

    def rows(self, rows: int) -> slice:
        own = range(rows)
        for shard in self.shards:
            own = own[shard.rows(len(own))]
        return slice(own.start, own.start + len(own))

    @property
    def groups(self) -> list["dist.ProcessGroup"]:
        return [shard.group for shard in self.shards]


class Tile(NamedTuple):
    """This process's share of a tensor that is split in any other way, as under tensor parallelism."""

    shape: tuple[int, ...]


Part = Shard | Cut | Tile | None


def is_dtensor(tensor: object) -> bool:
    if type(tensor) in PLAIN_TYPES:
        return False
    module = sys.modules.get("torch.distributed.tensor")  # Slow to import, and loaded already if a DTensor exists.
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    return tensor if type(tensor) in PLAIN_TYPES or not is_dtensor(tensor) else _compat.local_part(tensor)


def part_of(param: Any) -> Shard | Tile | None:
    """This process's share of a parameter, or None if it has the whole."""
    if type(param) in PLAIN_TYPES or not is_dtensor(param) or not (split := _split_axes(param)):
        return None
    placement, mesh = param.placements[split[0]], param.device_mesh
    if len(split) > 1 or type(placement).__name__ != "Shard" or placement.dim != 0:
        return Tile(tuple(local(param).shape))
    return _shard_along(mesh, split[0])


def cuts_by_dimension(param: Any, name: str) -> dict[int, tuple[Shard, ...]]:
    """How each dimension is split, from the outermost cut. FSDP2 cuts within the share of tensor parallelism."""
    cuts: dict[int, tuple[Shard, ...]] = {}
    for axis in reversed(_split_axes(param)) if is_dtensor(param) else ():
        placement, shard = param.placements[axis], _shard_along(param.device_mesh, axis)
        later = cuts.get(dim := placement.dim % param.ndim, ())
        if (stride := getattr(placement, "split_factor", 1)) not in (1, math.prod(each.world for each in later)):
            raise ValueError(f"{name} is placed as {param.placements}, but to be projected it must be cut in runs")
        if shard.world > 1:
            cuts[dim] = (shard, *later) if stride == 1 else (*later, shard)
    return cuts


def _shard_along(mesh: Any, axis: int) -> Shard:
    return Shard(mesh.get_group(axis), mesh.get_local_rank(axis), mesh.size(axis))


def shard_of(param: Any) -> Shard | None:
    """`part_of` for the rules that are never given a tile."""
    part = part_of(param)
    assert not isinstance(part, Tile)
    return part


def splitting_groups(param: Any) -> list["dist.ProcessGroup"]:
    """A sum over each of these in turn is a sum over the whole parameter."""
    return [param.device_mesh.get_group(axis) for axis in _split_axes(param)] if is_dtensor(param) else []


def is_misplaced_for(param: Any, tensor: Any) -> bool:
    return is_dtensor(tensor) and is_dtensor(param) and tensor.placements != param.placements


def _split_axes(param: Any) -> list[int]:
    return [axis for axis, placement in enumerate(param.placements) if not placement.is_replicate()]


def own_shape(part: Part, shape: tuple[int, ...]) -> tuple[int, ...]:
    if part is None or isinstance(part, Tile):
        return shape if part is None else part.shape
    rows = part.rows(shape[0])
    return (rows.stop - rows.start, *shape[1:])


def own_elements(part: Part, shape: Sequence[int]) -> range:
    """The row-major indices of this process's part of a tensor of `shape`. A tile counts its own, from 0."""
    if part is None or isinstance(part, Tile):
        return range(math.prod(shape if part is None else part.shape))
    rows, row_size = part.rows(shape[0]), math.prod(shape[1:])
    return range(rows.start * row_size, rows.stop * row_size)


def split_like(param: Any, part: Tensor, shape: Sequence[int], placements: Any = None) -> Any:
    """`part` as this process's share of a DTensor of `shape`, on `param`'s mesh and by default placed as that is."""
    from torch.distributed.tensor import DTensor

    layout = {"shape": torch.Size(shape), "stride": torch.empty(tuple(shape), device="meta").stride()}
    return DTensor.from_local(part, param.device_mesh, placements or param.placements, **layout)  # type: ignore[arg-type]


def split_by_rows(param: Any, whole: Tensor) -> Tensor:
    """A DTensor of `whole`, whose rows are divided among all the processes that divide `param`."""
    from torch.distributed.tensor import Shard as ByRows

    own = Cut(tuple(_shard_along(param.device_mesh, axis) for axis in _split_axes(param))).rows(len(whole))
    placements = [each if each.is_replicate() else ByRows(0) for each in param.placements]
    return split_like(param, whole[own].clone(), whole.shape, placements)
