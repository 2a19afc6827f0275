"""Whether sampling a block repays its own cost, from shapes and ratios alone."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from altopt.kernels.sampling.spec import WORTH_PACKING


class _Costs(NamedTuple):
    """Each cost is the FLOPs of a matrix product that takes as long, with a margin."""

    layer: float
    """The host's time for a layer that is sampled."""
    block: float
    """The host's further time for a block that drops samples."""
    value: float
    """Reading or writing one value."""


_CPU = _Costs(layer=1e7, block=2e7, value=30)
_GPU = _Costs(layer=6e10, block=5e11, value=400)
"""These are not measured: they are a CPU's host times, beside the rate and the bandwidth of an A100 in bf16."""


class Layer(NamedTuple):
    number: int
    inputs: int
    outputs: int
    trains: bool
    rows_per_token: float
    """It is below 1 for an expert."""
    live: float
    """The share of its rows that have a gradient."""
    ratio: float


class Verdict(NamedTuple):
    least_tokens: float
    """The block is sampled from this many tokens on."""
    busy: frozenset[int]
    """The layers whose rows are worth looking at."""
    exact_flops: float
    saved_flops: float
    """Both count one token, in the block's linear layers. The first includes the forward pass."""


def verdict(layers: Sequence[Layer], keep: float, device: torch.device) -> Verdict:
    costs, busy = _CPU if device.type == "cpu" else _GPU, set()
    exact = saved = spent = 0.0
    for layer in layers:
        product, width = 2 * layer.inputs * layer.outputs * layer.rows_per_token, layer.inputs + layer.outputs
        exact += product * (2 + layer.trains)
        saved += product * (1 + layer.trains) * (1 - keep)
        spent += costs.value * layer.rows_per_token * width * keep * (keep < 1)
        # Only on a CPU is the count of rows with a gradient known without waiting.
        live = layer.live if device.type == "cpu" and layer.live <= WORTH_PACKING else 1.0
        drawn = min(live, layer.ratio) if layer.trains else 1.0
        values = width + 2 * drawn * width * (drawn < 1) + (2 * live * width + layer.inputs) * (live < 1)
        gain, cost = product * (2 - live - drawn), costs.value * layer.rows_per_token * values
        if gain > cost:
            busy.add(layer.number)
            saved, spent = saved + keep * gain, spent + keep * cost
    fixed = costs.layer * len(layers) + costs.block if keep < 1 else costs.layer * len(busy)
    return Verdict(fixed / (saved - spent) if saved > spent else math.inf, frozenset(busy), exact, saved)
