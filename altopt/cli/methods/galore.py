"""8-bit AdamW and GaLore."""

from functools import partial
from typing import Any

import altopt
from altopt.cli.plugins import Method, Setup, Training, backpropagation


def _adamw_8bit(setup: Setup) -> Training:
    return backpropagation(setup, altopt.AdamW8bit(setup.model.named_parameters(), setup.lr, weight_decay=0.0))


def _galore(class_name: str, setup: Setup, **options: Any) -> Training:
    # A scale of 1 lets GaLore share AdamW's rate; a short run needs frequent refreshes.
    groups = altopt.galore_param_groups(setup.model, rank=setup.width // 4, update_proj_gap=50, scale=1.0, **options)
    return backpropagation(setup, getattr(altopt, class_name)(groups, setup.lr, weight_decay=0.0))


METHODS = [
    Method("adamw-8bit", "AdamW with 8-bit moments", _adamw_8bit),
    Method("galore-fp32", "AdamW's moments at rank = width/4", partial(_galore, "GaLoreAdamW")),
    Method("galore-8bit", "the same, in 8 bits", partial(_galore, "GaLoreAdamW8bit")),
    Method(
        "galore-residual", "8-bit GaLore with full-rank updates", partial(_galore, "GaLoreAdamW8bit", residual=True)
    ),
]
