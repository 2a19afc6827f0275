"""Moving a weight, and rounding it to its dtype."""

import torch
from torch import Tensor

from altopt.kernels.jobs.rules import Origin, WeightRule
from altopt.kernels.reference.random import WEIGHT_ROUNDING, random_bits


def round_to_bfloat16(values: Tensor, noise: Tensor) -> Tensor:
    """Round fp32 `values` away from zero with the probability that leaves them unbiased, by 16 bits of `noise`."""
    rounded = (values.view(torch.int32) + (noise & 0xFFFF).int()) & -0x10000
    return torch.where(values.isnan(), values, rounded.view(torch.float32)).bfloat16()


def move_weight(weight: Tensor, direction: Tensor, move: WeightRule, origin: Origin) -> None:
    moved = (weight.float() - move.lr * direction) * move.keep
    if weight.dtype is torch.bfloat16 and move.stochastic:
        moved = round_to_bfloat16(moved, random_bits(weight, origin, WEIGHT_ROUNDING))
    elif weight.dtype is torch.float16:
        moved = moved.clamp(torch.finfo(torch.float16).min, torch.finfo(torch.float16).max)
    weight.copy_(moved)
