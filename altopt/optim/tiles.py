"""Saving and loading the 8-bit moments of a tile: a process's part of a tensor that is not a run of whole rows.

While it runs, a tile's blocks are counted over its own values. Saved state counts them over the whole tensor, so that
it has one layout however the tensor is split. A code is rounded again only where the two scales differ.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from altopt.kernels.codec import SMALLEST_ABSMAX, block_count
from altopt.optim.formats.coded import EightBit
from altopt.optim.formats.stored import Stored
from altopt.optim.shards import local, splitting_groups

_SLAB = 1 << 18


def own_tile(param: Any, whole: Tensor) -> Tensor:
    """This process's values of a tensor of `param`'s shape."""
    for dim, indices in enumerate(_indices(param)):
        whole = whole.index_select(dim, indices.to(whole.device))
    return whole


def as_saved(param: Any, live: Stored) -> Stored:
    """The tile's codes under the scales of the whole tensor, which come with them. Every process must call it."""
    whole = torch.zeros(block_count(param.numel()), dtype=torch.float32, device=param.device)
    codes, scales = live.values.reshape(-1), live.scales.to(param.device)
    for _, own, blocks in _blocks(param, live.format.block, param.device):
        whole.scatter_reduce_(0, blocks, scales[own], "amax")
    for group in splitting_groups(param):
        dist.all_reduce(whole, dist.ReduceOp.MAX, group=group)
    whole, saved = whole.to(codes.device), torch.empty_like(codes)
    for slab, own, blocks in _blocks(param, live.format.block, codes.device):
        saved[slab] = _recoded(live, codes[slab], live.scales[own], whole[blocks])
    return Stored(live.format, saved.view(live.shape), whole)


def as_live(param: Any, saved: Stored) -> Stored:
    """Undo `as_saved`. The 8-bit codes may be of any format."""
    codes = saved.values.reshape(-1)
    whole = saved.scales.to(codes.device)
    live = Stored.zeros(EightBit(saved.format.signed), saved.shape, 0, codes.device)
    for slab, own, blocks in _blocks(param, saved.format.block, codes.device):
        live.scales.scatter_reduce_(0, own, whole[blocks], "amax")
        live.values.view(-1)[slab] = _recoded(saved, codes[slab], whole[blocks], live.scales[own])
    return live


def _recoded(source: Stored, codes: Tensor, old_scales: Tensor, new_scales: Tensor) -> Tensor:
    """Express the codes under new scales. Both kinds of scale come with one for each code."""
    format, ones = EightBit(source.format.signed), old_scales.new_ones(block_count(len(codes)))
    fractions = source.format.decode(codes, ones) * (old_scales / new_scales.clamp(min=SMALLEST_ABSMAX))
    recoded, _ = format.encode(fractions, ones)
    return torch.where(old_scales == new_scales, codes, recoded) if source.format == format else recoded


def _blocks(param: Any, whole_block: int, device: torch.device) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Slabs of the flat tile, with the number of each value's block in the tile and in the whole tensor."""
    indices = [each.to(device) for each in _indices(param)]
    size = math.prod(map(len, indices))
    for start in range(0, size, _SLAB):
        own = torch.arange(start, min(start + _SLAB, size), device=device)
        whole = torch.zeros_like(own)
        for length, along, at in zip(param.shape, indices, torch.unravel_index(own, local(param).shape), strict=True):
            whole = whole * length + along[at]
        yield slice(start, start + _SLAB), own // EightBit.block, whole // whole_block


def _indices(param: Any) -> list[Tensor]:
    """For each dimension, the indices that this process has. torch splits a range as it split the parameter."""
    from torch.distributed.tensor import Replicate, distribute_tensor

    found = []
    for dim, length in enumerate(param.shape):
        line = torch.arange(length).view([length if each == dim else 1 for each in range(param.ndim)])
        placements = [each if getattr(each, "dim", None) == dim else Replicate() for each in param.placements]
        found.append(local(distribute_tensor(line, param.device_mesh, placements, src_data_rank=None)).flatten())
    if tuple(map(len, found)) != local(param).shape:
        raise ValueError(f"a part of shape {tuple(local(param).shape)} is not what {param.placements} gives")
    return found
