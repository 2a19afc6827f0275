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


class Tile(NamedTuple):
    """This process's share of a tensor that is split in any other way, as under tensor parallelism."""

    shape: tuple[int, ...]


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
    return Shard(mesh.get_group(split[0]), mesh.get_local_rank(split[0]), mesh.size(split[0]))


def shard_of(param: Any) -> Shard | None:
    """`part_of` for the rules that read matrices, which are never given a tile."""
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


def own_shape(part: Shard | Tile | None, shape: tuple[int, ...]) -> tuple[int, ...]:
    if not isinstance(part, Shard):
        return shape if part is None else part.shape
    rows = part.rows(shape[0])
    return (rows.stop - rows.start, *shape[1:])


def own_elements(part: Shard | Tile | None, shape: Sequence[int]) -> range:
    """The row-major indices of this process's part of a tensor of `shape`. A tile counts its own, from 0."""
    if not isinstance(part, Shard):
        return range(math.prod(shape if part is None else part.shape))
    rows, row_size = part.rows(shape[0]), math.prod(shape[1:])
    return range(rows.start * row_size, rows.stop * row_size)


def split_like(param: Any, part: Tensor, shape: Sequence[int]) -> Tensor:
    """`part` as this process's share of a DTensor of `shape`, placed as `param` is."""
    from torch.distributed.tensor import DTensor

    stride = torch.empty(tuple(shape), device="meta").stride()
    return DTensor.from_local(part, param.device_mesh, param.placements, shape=torch.Size(shape), stride=stride)
