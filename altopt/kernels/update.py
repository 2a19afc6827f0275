"""Moving a weight and rounding it to its dtype, which every operation that steps one does alike."""

from typing import NamedTuple

import torch
from torch import Tensor

from altopt.kernels.random import WEIGHT_ROUNDING, Seed, random_bits
from altopt.kernels.records import Record

MOVE_RECORD = Record("Move", "double lr keep; int stochastic")
FLOAT16 = torch.finfo(torch.float16)


class Move(NamedTuple):
    """`W ← (W − lr · direction) · keep`. A 16-bit weight rounds stochastically if asked, and fp16 saturates."""

    lr: float
    keep: float
    stochastic: bool

    def is_stochastic_for(self, weight: Tensor) -> bool:
        return bool(self.stochastic) and weight.dtype is not torch.float32


def round_stochastically(values: Tensor, noise: Tensor, dtype: torch.dtype) -> Tensor:
    """Round fp32 `values` to those of bf16 or fp16, away from zero with the probability that leaves them unbiased."""
    dropped = 0xFFFF if dtype is torch.bfloat16 else 0x1FFF
    # fp16's subnormals are spaced as its smallest normal values are, so they are rounded while lifted among those.
    lift = 0.0 if dtype is torch.bfloat16 else (values.abs() < FLOAT16.smallest_normal) * FLOAT16.smallest_normal
    rounded = ((values.abs() + lift).view(torch.int32) + (noise & dropped).int()) & ~dropped
    return torch.where(values.isnan(), values, (rounded.view(torch.float32) - lift).copysign(values))


def move_weight(weight: Tensor, direction: Tensor, move: Move, seed: Seed) -> None:
    moved = (weight.float() - move.lr * direction) * move.keep
    if weight.dtype is torch.float16:
        moved = moved.clamp(FLOAT16.min, FLOAT16.max)
    if move.is_stochastic_for(weight):
        moved = round_stochastically(moved, random_bits(weight, seed, WEIGHT_ROUNDING), weight.dtype)
    weight.copy_(moved)
