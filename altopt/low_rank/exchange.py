"""The messages of a steady step for weights that are split. Many weights share each of them.

While its layer's backward pass runs, such a weight is *open*: it has the bases of the layer's tile, and sums that
tile's projection. Closing it leaves each process only its own rows of the sum over all processes.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from altopt.optim.collectives import gathered, sum_whole, summed
from altopt.optim.shards import Cut


def open_all(weights: Sequence[Any]) -> None:
    """Every process must call, with the same weights."""
    alike: dict[Cut, list[tuple[Any, bool, Tensor]]] = {}
    for weight in weights:
        weight.near, weight.near_source = {}, weight.own_bases()
        for left, own in weight.near_source.items():
            weight.near[left] = own  # This keeps the order of the sides.
            alike.setdefault(weight.tiling.basis(left).inner, []).append((weight, left, own.to(weight.device)))
    for cut, entries in alike.items():
        heights = [weight.tiling.basis(left).tile_height for weight, left, _ in entries]
        for (weight, left, _), basis in zip(entries, gathered(cut, [own for *_, own in entries], heights), strict=True):
            weight.near[left] = basis


def close_all(weights: Sequence[Any], data_groups: Sequence["dist.ProcessGroup"]) -> list[Tensor]:
    """This process's rows of each weight's projection, as a mean over `data_groups`. Every process must call."""
    alike: dict[Cut, dict[int, Tensor]] = {}
    for at, weight in enumerate(weights):
        share, partial = weight.tiling.thin, weight.partial
        if partial is None:
            columns = next(iter(weight.own_bases().values())).shape[-1]  # A GPU's refresh has more than the rank.
            shape = share.tile_height, *weight.geometry.projected_shape[1:-1], columns
            partial = torch.zeros(shape, dtype=torch.float32, device=weight.device)
        alike.setdefault(share.inner, {})[at], weight.partial, weight.near = partial, None, None
    results: dict[int, Tensor] = {}
    for cut, partials in alike.items():
        own = summed(cut, list(partials.values()), math.prod(group.size() for group in data_groups))
        for group in (group for group in data_groups if group not in cut.groups):
            sum_whole(group, own)
        results |= dict(zip(partials, own, strict=True))
    return [results[at].to(weight.param.device) for at, weight in enumerate(weights)]
