"""The messages of a steady step. Many weights share each of them, and every process must call with the same weights.

While its layer's backward pass runs, a split weight is *open*: it has the bases of the layer's tile, and sums that
tile's projection. Closing it leaves each process only its own rows of the sum over all processes.
"""

import itertools
import math
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from altopt.kernels.plan import batches
from altopt.optim.collectives import gathered, sum_whole, summed, with_all_at_once
from altopt.optim.shards import Cut

_MESSAGE_VALUES = 1 << 23
Groups = Sequence["dist.ProcessGroup"]
Weight = Any
"""A `ProjectedWeight`, whose module imports this one."""


def in_messages(weights: list[Weight]) -> list[list[Weight]]:
    return batches(weights, [math.prod(weight.geometry.projected_shape) for weight in weights], _MESSAGE_VALUES)


def mean_over(data_groups: Groups, tile_groups: Groups = ()) -> Callable[[Tensor], Tensor] | None:
    """A function that averages a tensor over the data, and sums it over tiles. It may overwrite the tensor."""

    def mean(tensor: Tensor) -> Tensor:
        tensor = tensor.contiguous().div_(math.prod(group.size() for group in data_groups))
        for group in (*data_groups, *tile_groups):
            dist.all_reduce(tensor, group=group)
        return tensor

    return mean if data_groups or tile_groups else None


@torch.no_grad()
def open_all(weights: Sequence[Weight]) -> None:
    """Gather the bases of those that are split, have bases, and are not open yet."""
    wanted = [each for each in weights if each.is_split and each.param.requires_grad and not each.needs_basis]
    for batch in in_messages([weight for weight in wanted if not weight.is_open]):
        alike: dict[Cut, list[tuple[Weight, bool, Tensor]]] = {}
        for weight in batch:
            weight.near_source = weight.own_bases()
            weight.near = dict(weight.near_source)
            for left, own in weight.near_source.items():
                alike.setdefault(weight.tiling.basis(left).inner, []).append((weight, left, own.to(weight.device)))
        for cut, entries in alike.items():
            heights = [weight.tiling.basis(left).tile_height for weight, left, _ in entries]
            bases = gathered(cut, [own for *_, own in entries], heights)
            for (weight, left, _), basis in zip(entries, bases, strict=True):
                weight.near[left] = basis


def close_all(weights: Sequence[Weight], data_groups: Groups) -> list[Tensor]:
    """This process's rows of each open weight's projection, as a mean over the data."""
    alike: dict[Cut, dict[int, Tensor]] = {}
    for at, weight in enumerate(weights):
        share, partial = weight.tiling.thin, weight.partial
        if partial is None:
            columns = next(iter(weight.near.values())).shape[-1]  # A GPU's refresh has more than the rank.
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


def average(weights: list[Weight], dormant: Container[int], data_groups: Groups) -> list[list[bool]]:
    """Make each weight's sum the mean of all processes'. One that no process has used keeps the gradient that it had.

    Returns, for each weight, whether any process has used it, and then whether any has each of its `wishes`.
    """
    own = [[weight.was_used(weight.number in dormant), *weight.wishes()] for weight in weights]
    is_usual = all(notes == [True] for notes in own)  # Then this process need not wait to hear the others'.
    flat, device = [note for notes in own for note in notes], weights[0].device
    shares = (torch.ones(len(flat), device=device) if is_usual else torch.tensor(flat, device=device)).float()
    in_place, to_add = list[Tensor](), dict[int, Tensor]()
    for at, (weight, (is_used, *_)) in enumerate(zip(weights, own, strict=True)):
        if not weight.is_split and weight.number not in dormant:
            if not is_used:
                to_add[at] = shares.new_zeros(weight.geometry.projected_shape)
            in_place.append(weight.running_sum().values if is_used else to_add[at])
    replace_by_means([*in_place, shares], data_groups, device)
    opened = [at for at, weight in enumerate(weights) if weight.near is not None]
    to_add |= dict(zip(opened, close_all([weights[at] for at in opened], data_groups), strict=True))
    answers = iter(flat if is_usual else shares.bool().tolist())
    heard = [list(itertools.islice(answers, len(notes))) for notes in own]
    for at, values in to_add.items():
        if heard[at][0]:
            weights[at].add_to_sum(values.to(weights[at].param.device))
    return heard


def replace_by_means(tensors: list[Tensor], data_groups: Groups, device: torch.device) -> None:
    """Under FSDP2's offload the tensors are on the host, and the messages go through `device`."""
    if mean := mean_over(data_groups):
        with_all_at_once(near := [tensor.to(device) for tensor in tensors], mean)
        for tensor, result in zip(tensors, near, strict=True):
            if result is not tensor:
                tensor.copy_(result)
