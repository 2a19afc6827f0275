"""Percentile clipping, without a host sync."""

import torch
from torch import Tensor

from altopt.optim.adam_batch import slab_rows
from altopt.optim.shards import Shard

HISTORY = 100


def clipping_scale(grad: Tensor, shard: Shard | None, history: Tensor, step: int, percentile: int) -> Tensor:
    """Record the gradient's norm, and return the factor that brings it down to the percentile of those recorded.

    Zeros in `history` are empty places: counting them would scale the first gradients to nothing.
    """
    slabs = torch.atleast_1d(grad).split(slab_rows(grad))
    square = torch.stack([slab.float().square().nan_to_num_(0.0, 0.0).sum() for slab in slabs]).sum()
    if shard:
        torch.distributed.all_reduce(square, group=shard.group)
    norm = square.sqrt().nan_to_num(posinf=torch.finfo(torch.float32).max ** 0.5)
    history[(step - 1) % HISTORY] = norm
    recorded = history.count_nonzero()
    place = (HISTORY - recorded + recorded * percentile // 100).clamp(max=HISTORY - 1)
    limit = history.sort().values.gather(0, place.view(1)).view(())
    return torch.where(norm > limit, limit / norm, 1.0)
