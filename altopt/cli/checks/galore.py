"""8-bit AdamW and GaLore, through the optimizers themselves."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import altopt
from altopt.cli.plugins import Check, after_three_steps

_SHAPES = ((150, 70), (70, 150))  # Both sides of the projection, and no multiple of a tile.


def _updates(
    class_name: str, backend: str, device: torch.device, dtype: torch.dtype = torch.float32, **group: Any
) -> list[Tensor]:
    weights = [torch.nn.Parameter(torch.zeros(shape, dtype=dtype, device=device)) for shape in _SHAPES]
    groups = [{"params": weights, **group}]
    # A large epsilon keeps entries near zero, whose sign is a matter of rounding, from dominating the error.
    optimizer = getattr(altopt, class_name)(groups, lr=0.1, eps=0.1, weight_decay=0.1, backend=backend)
    return after_three_steps(optimizer, weights)


CHECKS = [
    Check("AdamW, 8-bit", partial(_updates, "AdamW8bit"), 5e-3),
    Check("GaLore", partial(_updates, "GaLoreAdamW", rank=32)),
    Check("GaLore, 8-bit", partial(_updates, "GaLoreAdamW8bit", rank=32), 5e-3),
    Check("GaLore, 8-bit, bf16", partial(_updates, "GaLoreAdamW8bit", dtype=torch.bfloat16, rank=32), 3e-2),
    Check("GaLore, residual", partial(_updates, "GaLoreAdamW", rank=32, residual=True)),
]
