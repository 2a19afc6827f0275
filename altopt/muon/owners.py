"""Under FSDP2, sending each matrix's rows to the one process that orthogonalises it, and back."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch.distributed as dist
from torch import Tensor

from altopt.optim.shards import Shard

Item = TypeVar("Item")


class Turn(NamedTuple):
    """One exchange of matrices between all processes."""

    shard: Shard
    counts: list[int]
    """How many of the matrices each process owns, in the order of the matrices."""


def turns(shard: Shard, items: Sequence[Item], most: int, first: int) -> Iterator[tuple[Turn, list[Item]]]:
    """Deal the items out from the rank `first` on, with at most `most` for each process in a turn."""
    for start in range(0, len(items), most * shard.world):
        dealt = items[start : start + most * shard.world]
        hands = [dealt[(rank - first) % shard.world :: shard.world] for rank in range(shard.world)]
        yield Turn(shard, list(map(len, hands))), [item for hand in hands for item in hand]


def to_owners(turn: Turn, own_rows: Tensor, spare: Tensor, wholes: Tensor) -> None:
    """`own_rows` are this process's of all the turn's matrices, and `wholes` the matrices that it owns."""
    parts, sizes, own_sizes = _parts(turn, own_rows, wholes)
    dist.all_to_all_single(spare.view(-1), own_rows.view(-1), sizes, own_sizes, group=turn.shard.group)
    for part, received in zip(parts, spare.view(-1).split(sizes), strict=True):
        part.copy_(received.view(part.shape))


def from_owners(turn: Turn, own_rows: Tensor, spare: Tensor, wholes: Tensor) -> None:
    parts, sizes, own_sizes = _parts(turn, own_rows, wholes)
    for part, sent in zip(parts, spare.view(-1).split(sizes), strict=True):
        sent.view(part.shape).copy_(part)
    dist.all_to_all_single(own_rows.view(-1), spare.view(-1), own_sizes, sizes, group=turn.shard.group)


def _parts(turn: Turn, own_rows: Tensor, wholes: Tensor) -> tuple[list[Tensor], list[int], list[int]]:
    """Each process's rows of `wholes`, their sizes, and the sizes of each owner's part of `own_rows`."""
    parts = [wholes[:, turn.shard._replace(rank=rank).rows(wholes.shape[1])] for rank in range(turn.shard.world)]
    return parts, [part.numel() for part in parts], [count * own_rows[0].numel() for count in turn.counts]
