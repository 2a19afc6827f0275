"""Exchanges between processes. A list of tensors costs one collective."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from altopt import _compat
from altopt.kernels.plan import Plan
from altopt.optim.shards import Cut, Shard


class Share(NamedTuple):
    """This process's rows of a tensor."""

    rows: Tensor
    whole_height: int


def gather(plan: Plan, shard: Shard, shares: Sequence[Share]) -> list[Tensor]:
    """Plan a copy of each whole tensor in scratch. It sends bytes, so the dtypes may differ."""
    wholes = [plan.scratch((shard.world * shard.chunk(height), *rows.shape[1:]), rows.dtype) for rows, height in shares]
    joined = [whole.view(shard.world, -1).view(torch.uint8) for whole in wholes]
    with plan.scope():
        buffer = plan.scratch((1 + shard.world, sum(each.shape[1] for each in joined)), torch.uint8)
        plan.call(_gather, shard, [share.rows for share in shares], buffer[0], buffer[1:], joined)
    return [whole[: share.whole_height] for whole, share in zip(wholes, shares, strict=True)]


def _gather(shard: Shard, own: Sequence[Tensor], sent: Tensor, received: Tensor, joined: list[Tensor]) -> None:
    sizes, pieces = [each.shape[1] for each in joined], []
    for rows, size in zip(own, sizes, strict=True):
        pieces += [rows.view(-1).view(torch.uint8)] if rows.numel() else []
        pieces += [received[0, : size - rows.nbytes]] if size > rows.nbytes else []  # Any bytes will do as padding.
    torch.cat(pieces, out=sent)
    dist.all_gather(list(received), sent, group=shard.group)
    torch.split_with_sizes_copy(received, sizes, dim=1, out=joined)


def gathered(cut: Cut, tensors: Sequence[Tensor], heights: Sequence[int]) -> list[Tensor]:
    """The whole tensors, of one dtype, from this process's rows of each. Under an empty cut they are those given."""
    if not cut.shards:
        return list(tensors)
    shard, *inner = cut.shards
    own = gathered(Cut(tuple(inner)), tensors, [len(range(height)[shard.rows(height)]) for height in heights])
    padded = [_padded(rows, shard.chunk(height)) for rows, height in zip(own, heights, strict=True)]
    sent = torch.cat([each.flatten() for each in padded])
    dist.all_gather(list(received := sent.new_empty(shard.world, len(sent))), sent, group=shard.group)
    parts = zip(received.split([each.numel() for each in padded], dim=1), padded, heights, strict=True)
    return [part.reshape(shard.world * len(like), *like.shape[1:])[:height] for part, like, height in parts]


def summed(cut: Cut, tensors: Sequence[Tensor], divisor: int = 1) -> list[Tensor]:
    """This process's rows of each tensor's sum over all processes of the cut, over `divisor`. It may overwrite them."""
    if divisor != 1:
        _compat.multiply_each(list(tensors), 1 / divisor)
    for shard in cut.shards:
        chunks = [shard.chunk(len(each)) for each in tensors]
        padded = [_padded(each, shard.world * chunk) for each, chunk in zip(tensors, chunks, strict=True)]
        sent = torch.cat([each.reshape(shard.world, each.numel() // shard.world) for each in padded], dim=1)
        dist.reduce_scatter(received := torch.empty_like(sent[0]), list(sent), group=shard.group)
        parts = zip(received.split([each.numel() // shard.world for each in padded]), chunks, tensors, strict=True)
        tensors = [part.view(chunk, *like.shape[1:])[: len(like[shard.rows(len(like))])] for part, chunk, like in parts]
    return list(tensors)


def _padded(rows: Tensor, height: int) -> Tensor:
    return rows if len(rows) == height else torch.cat([rows, rows.new_zeros(height - len(rows), *rows.shape[1:])])


def sum_own_rows(plan: Plan, cut: Cut, tensors: Sequence[Tensor]) -> None:
    """Plan to replace this process's rows of each fp32 tensor by their sum over all processes of the cut."""
    for shard, own in _levels(cut, tensors):
        _exchange(plan, shard, own, sums=True)


def share_own_rows(plan: Plan, cut: Cut, tensors: Sequence[Tensor]) -> None:
    """Plan to fill in the other processes' rows of each fp32 tensor."""
    for shard, own in reversed(list(_levels(cut, tensors))):
        _exchange(plan, shard, own, sums=False)


def _levels(cut: Cut, tensors: Sequence[Tensor]) -> Iterator[tuple[Shard, Sequence[Tensor]]]:
    """Each shard, with the rows that it divides. If there are none, that is so for all of its processes."""
    for shard in cut.shards:
        if any(map(len, tensors)):
            yield shard, tensors
        tensors = [each[shard.rows(len(each))] for each in tensors]


def sum_whole(group: "dist.ProcessGroup | None", tensors: Sequence[Tensor], divisor: int = 1) -> None:
    """Replace each tensor by its sum over all processes, taken in fp32 or better, over `divisor`."""

    def total(flat: Tensor) -> Tensor:
        dist.all_reduce(flat if divisor == 1 else flat.div_(divisor), group=group)
        return flat

    with_all_at_once(tensors, total)


def with_all_at_once(tensors: Sequence[Tensor], exchange: Callable[[Tensor], Tensor]) -> None:
    """Replace the tensors by what `exchange` makes of one flat copy of them all, in fp32 or better."""
    flat = torch.cat([tensor.flatten().to(torch.promote_types(tensor.dtype, torch.float32)) for tensor in tensors])
    for tensor, part in zip(tensors, exchange(flat).split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))


def _exchange(plan: Plan, shard: Shard, tensors: Sequence[Tensor], *, sums: bool) -> None:
    """One buffer holds this process's rows of all tensors, and one for each rank holds that rank's."""
    sizes = [shard.chunk(len(tensor)) * math.prod(tensor.shape[1:]) for tensor in tensors]

    def rows_and_places(buffers: dict[int, Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        rows, places = [], []
        for rank, buffer in buffers.items():
            for tensor, room in zip(tensors, buffer.split(sizes), strict=True):
                rows.append(tensor[shard._replace(rank=rank).rows(len(tensor))].view(-1))
                places.append(room[: len(rows[-1])])
        return rows, places

    with plan.scope():
        own, *by_rank = plan.scratch((1 + shard.world, sum(sizes)))
        ours, everyones = rows_and_places({shard.rank: own}), rows_and_places(dict(enumerate(by_rank)))
        plan.call(_compat.copy_each, *reversed(everyones if sums else ours))
        if sums:
            plan.call(lambda into, sent: dist.reduce_scatter(into, sent, group=shard.group), own, by_rank)
        else:
            plan.call(lambda into, sent: dist.all_gather(into, sent, group=shard.group), by_rank, own)
        plan.call(_compat.copy_each, *(ours if sums else everyones))
