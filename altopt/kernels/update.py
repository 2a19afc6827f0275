"""Moving a weight and rounding it to its dtype, which every operation that steps one does alike."""

from typing import NamedTuple

import torch
from torch import Tensor

from altopt.kernels.random import WEIGHT_ROUNDING, Seed, random_bits
from altopt.kernels.records import Record

MOVE_RECORD = Record("Move", "double lr keep; int stochastic")


class Move(NamedTuple):
    """`W ← (W − lr · direction) · keep`. bf16 rounds stochastically if asked; fp16 rounds to nearest and saturates."""

    lr: float
    keep: float
    stochastic: bool


def round_to_bfloat16(values: Tensor, noise: Tensor) -> Tensor:
    """Round fp32 `values` away from zero with the probability that leaves them unbiased, by 16 bits of `noise`."""
    rounded = (values.view(torch.int32) + (noise & 0xFFFF).int()) & -0x10000
    return torch.where(values.isnan(), values, rounded.view(torch.float32)).bfloat16()


def move_weight(weight: Tensor, direction: Tensor, move: Move, seed: Seed) -> None:
    moved = (weight.float() - move.lr * direction) * move.keep
    if weight.dtype is torch.bfloat16 and move.stochastic:
        moved = round_to_bfloat16(moved, random_bits(weight, seed, WEIGHT_ROUNDING))
    elif weight.dtype is torch.float16:
        moved = moved.clamp(torch.finfo(torch.float16).min, torch.finfo(torch.float16).max)
    weight.copy_(moved)
