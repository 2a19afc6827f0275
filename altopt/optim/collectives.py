"""Exchanges between processes. A list of tensors costs one collective."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from altopt.optim.shards import Shard


class Share(NamedTuple):
    """This process's rows of a tensor."""

    rows: Tensor
    whole_height: int


def gather(shard: Shard, shares: Sequence[Share]) -> list[Tensor]:
    """A new copy of each whole tensor. It sends bytes, so the dtypes may differ."""
    row_sizes = [math.prod(rows.shape[1:]) for rows, _ in shares]
    sizes = [shard.chunk(height) * size * rows.itemsize for (rows, height), size in zip(shares, row_sizes, strict=True)]
    missing = [size - rows.nbytes for (rows, _), size in zip(shares, sizes, strict=True)]
    padding = torch.zeros(max(missing), dtype=torch.uint8, device=shares[0].rows.device)
    pieces = []
    for (rows, _), count in zip(shares, missing, strict=True):
        pieces += [rows.contiguous().view(-1).view(torch.uint8)] if rows.numel() else []
        pieces += [padding[:count]] if count else []
    sent = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
    received = sent.new_empty(shard.world, len(sent))
    dist.all_gather(list(received), sent, group=shard.group)
    joined = [received]
    if len(shares) > 1:
        joined = [sent.new_empty(shard.world, size) for size in sizes]
        torch.split_with_sizes_copy(received, sizes, dim=1, out=joined)
    return [
        whole.view(-1).view(rows.dtype)[: height * size].view(height, *rows.shape[1:])
        for (rows, height), size, whole in zip(shares, row_sizes, joined, strict=True)
    ]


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


def sum_whole(group: "dist.ProcessGroup | None", tensors: Sequence[Tensor], divisor: int = 1) -> None:
    """Replace each tensor by its sum over all processes, taken in fp32 or better, over `divisor`."""
    flat = torch.cat([tensor.flatten().to(torch.promote_types(tensor.dtype, torch.float32)) for tensor in tensors])
    dist.all_reduce(flat if divisor == 1 else flat.div_(divisor), group=group)
    for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(total.view(tensor.shape))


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
