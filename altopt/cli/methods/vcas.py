"""AdamW on sampled gradients."""

import itertools
from collections.abc import Sequence
from functools import partial

from torch import Tensor

import altopt.vcas
from altopt.cli.plugins import Method, Setup, Training, backpropagation
from altopt.optim.adamw import AdamW


def _vcas(setup: Setup, ratio: float | None = None) -> Training:
    # A short run has room for few probes, so each takes a long stride.
    args = altopt.vcas.VcasSampleArguments(cal_var_freq=50, s_update_step=0.05, w_ratio_mul=0.7)
    scheme = altopt.vcas.apply(setup.model, args)
    plain = backpropagation(setup, AdamW(setup.model.named_parameters(), setup.lr, weight_decay=0.0))
    if ratio is not None:
        scheme.set_ratios(act=ratio, weight=ratio)
        return plain
    steps = itertools.count()

    def step(batches: Sequence[Tensor]) -> None:
        if next(steps) % args.cal_var_freq == 0:
            scheme.adapt(setup.loss, (setup.draw() for _ in range(args.cal_var_m)))
        plain.step(batches)

    return Training(step, plain.optimizers)


METHODS = [
    Method("vcas-fixed", "backward on half the samples and rows", partial(_vcas, ratio=0.5)),
    Method("vcas-adaptive", "the same, as a variance budget allows", _vcas, default=False),
]
