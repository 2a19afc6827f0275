"""8-bit AdamW and GaLore."""

from functools import partial
from typing import Any

import altopt
from altopt.cli.plugins import Method, Rates, Setup, Training, backpropagation


def _adamw_8bit(setup: Setup) -> Training:
    return backpropagation(setup, altopt.AdamW8bit(setup.model.named_parameters(), setup.lr, weight_decay=0.0))


def _galore(class_name: str, setup: Setup, gap: int = 50, **options: Any) -> Training:
    assert setup.rank is not None
    # With a scale of 1 the projected weights move at the given rate; a short run needs frequent refreshes.
    groups = altopt.galore_param_groups(setup.model, setup.rank, update_proj_gap=gap, scale=1.0, **options)
    return backpropagation(setup, getattr(altopt, class_name)(groups, setup.lr, weight_decay=0.0))


def _low_rank(setup: Setup) -> Training:
    # With no residual, only a refresh lets a weight leave the subspace of the first batch.
    training = _galore("AdamW8bit", setup, gap=10, embeddings="project")
    altopt.low_rank_backward(setup.model, training.optimizers[0])
    return training


def _thin(width: int) -> int:
    return min(64, _quarter(width))


def _quarter(width: int) -> int:
    return max(1, width // 4)


_ADAMW = "optimizer = altopt.AdamW8bit(model.named_parameters(), lr={lr})"
_GALORE = "optimizer = altopt.AdamW8bit(altopt.galore_param_groups(model, rank={rank}, scale=1), lr={lr})"
_LOW_RANK = """\
groups = altopt.galore_param_groups(model, rank={rank}, scale=1, embeddings="project")
optimizer = altopt.AdamW8bit(groups, lr={lr})
altopt.low_rank_backward(model, optimizer)"""
_projected = partial(Method, rates=Rates(pretrained=2e-4), rank=_quarter)
METHODS = [
    Method("adamw-8bit", "AdamW with 8-bit moments", _adamw_8bit, short_list=True, recipe=_ADAMW),
    _projected("galore-fp32", "AdamW's moments at a low rank", partial(_galore, "GaLoreAdamW")),
    _projected("galore-8bit", "8-bit moments at a low rank", partial(_galore, "GaLoreAdamW8bit"), recipe=_GALORE),
    _projected(
        "galore-residual",
        "8-bit GaLore with full-rank updates",
        partial(_galore, "GaLoreAdamW8bit", residual=True),
        short_list=True,
    ),
    Method(
        "galore-low-rank",
        "8-bit GaLore with no whole gradients",
        _low_rank,
        short_list=True,
        rates=Rates(pretrained=5e-4),
        rank=_thin,
        recipe=_LOW_RANK,
    ),
]
