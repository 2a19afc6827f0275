"""Exchanges between the shards of fp32 matrices. A list of matrices costs one collective."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from altopt.optim.shards import Shard


def gather_rows(shard: Shard, own: Tensor, rows: int) -> Tensor:
    """The whole matrix, in fp32, from each process's rows."""
    chunk = shard.chunk(rows)
    whole = own.new_empty(chunk * shard.world, *own.shape[1:], dtype=torch.float32)
    padded = whole.new_zeros(chunk, *own.shape[1:])
    padded[: len(own)] = own
    dist.all_gather(list(whole.split(chunk)), padded, group=shard.group)
    return whole[:rows]


def sum_own_rows(shard: Shard, tensors: Sequence[Tensor]) -> None:
    """Replace this process's rows of each tensor by their sum over all processes."""
    outgoing = [_packed(shard._replace(rank=rank), tensors) for rank in range(shard.world)]
    summed = torch.empty_like(outgoing[0])
    dist.reduce_scatter(summed, outgoing, group=shard.group)
    _unpack(shard, summed, tensors)


def share_own_rows(shard: Shard, tensors: Sequence[Tensor]) -> None:
    """Fill in the other processes' rows of each tensor."""
    own = _packed(shard, tensors)
    incoming = [torch.empty_like(own) for _ in range(shard.world)]
    dist.all_gather(incoming, own, group=shard.group)
    for rank, packed in enumerate(incoming):
        if rank != shard.rank:
            _unpack(shard._replace(rank=rank), packed, tensors)


def sum_whole(shard: Shard, tensors: Sequence[Tensor]) -> None:
    """Replace each small tensor by its sum over all processes."""
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    dist.all_reduce(flat, group=shard.group)
    parts = flat.split([tensor.numel() for tensor in tensors])
    torch._foreach_copy_([tensor.view(-1) for tensor in tensors], list(parts))


def _places(shard: Shard, packed: Tensor, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The shard's rows of each tensor, flat, and where they lie in `packed`."""
    rows = [tensor[shard.rows(len(tensor))].view(-1) for tensor in tensors]
    rooms = packed.split(_room_sizes(shard, tensors))
    return rows, [room[: len(part)] for room, part in zip(rooms, rows, strict=True)]


def _room_sizes(shard: Shard, tensors: Sequence[Tensor]) -> list[int]:
    return [shard.chunk(len(tensor)) * math.prod(tensor.shape[1:]) for tensor in tensors]


def _packed(shard: Shard, tensors: Sequence[Tensor]) -> Tensor:
    packed = tensors[0].new_zeros(sum(_room_sizes(shard, tensors)))
    rows, places = _places(shard, packed, tensors)
    torch._foreach_copy_(places, rows)
    return packed


def _unpack(shard: Shard, packed: Tensor, tensors: Sequence[Tensor]) -> None:
    torch._foreach_copy_(*_places(shard, packed, tensors))
