"""Percentile clipping, without a host sync."""

from typing import Any

import torch
from torch import Tensor

from altopt.kernels.plan import Plan
from altopt.optim.rule import Operands
from altopt.optim.shards import splitting_groups
from altopt.optim.staging import slab_rows

HISTORY = 100


def plan_clipping(plan: Plan, parameter: Operands, grad: Tensor) -> Tensor:
    """Record the gradient's norm. Returns the factor that brings it down to the percentile of those recorded."""
    slot, scale, grad = parameter.slot, plan.scratch(()), grad if grad.ndim else grad.view(1)
    options = splitting_groups(slot.param), parameter.seed.step, slot.group["percentile_clipping"]
    with plan.scope():
        slab = plan.scratch((max(1, min(len(grad), slab_rows(grad))), *grad.shape[1:]))
        plan.call(_clip, grad, slab, parameter.state["grad_norms"], scale, *options, temporary_bytes=1 << 16)
    return scale


def _clip(
    grad: Tensor, slab: Tensor, history: Tensor, scale: Tensor, groups: list[Any], step: int, percentile: int
) -> None:
    """Zeros in `history` are empty places: counting them would scale the first gradients to nothing."""
    squares = [slab[: len(rows)].copy_(rows).square_().nan_to_num_(0.0, 0.0).sum() for rows in grad.split(len(slab))]
    square = torch.stack(squares).sum()
    for group in groups:
        torch.distributed.all_reduce(square, group=group)
    norm = square.sqrt().nan_to_num(posinf=torch.finfo(torch.float32).max ** 0.5)
    history[(step - 1) % HISTORY] = norm
    recorded = history.count_nonzero()
    place = (HISTORY - recorded + recorded * percentile // 100).clamp(max=HISTORY - 1)
    limit = history.sort().values.gather(0, place.view(1)).view(())
    scale.copy_(torch.where(norm > limit, limit / norm, 1.0))
