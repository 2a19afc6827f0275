"""AdamW on sampled gradients."""

from functools import partial

import altopt.vcas
from altopt.cli.plugins import Method, Setup, Training, backpropagation
from altopt.optim.adamw import AdamW


def _vcas(setup: Setup, ratio: float | None = None) -> Training:
    scheme = altopt.vcas.apply(setup.model, adaptive=ratio is None)
    if ratio is not None:
        scheme.set_ratios(act=ratio, weight=ratio)
    return backpropagation(setup, AdamW(setup.model.named_parameters(), setup.lr, weight_decay=0.0))


METHODS = [
    Method("vcas-fixed", "backward on half the samples and rows", partial(_vcas, ratio=0.5)),
    Method("vcas-adaptive", "sampling as far as it is safe and pays", _vcas, default=False),
]
