"""The baseline."""

import torch

from altopt.cli.plugins import Method, Setup, Training, backpropagation


def _prepare(setup: Setup) -> Training:
    return backpropagation(setup, torch.optim.AdamW(setup.model.parameters(), setup.lr, weight_decay=0.0, fused=True))


_RECIPE = "optimizer = torch.optim.AdamW(model.parameters(), lr={lr}, fused=True)"
BASELINE = Method("adamw", "torch's fused AdamW, the baseline", _prepare, short_list=True, recipe=_RECIPE)
METHODS = [BASELINE]
