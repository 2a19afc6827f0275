"""Muon."""

from functools import partial

import altopt
from altopt.cli.plugins import Method, Rates, Setup, Training, backpropagation

_RATE_OVER_ADAMWS = 4


def _muon(bits: int, setup: Setup) -> Training:
    groups = altopt.muon_param_groups(setup.model, lr=setup.lr)
    return backpropagation(setup, altopt.Muon(groups, setup.lr / _RATE_OVER_ADAMWS, weight_decay=0.0, state_bits=bits))


def _method(bits: int, *, default: bool = True) -> Method:
    groups = "groups = altopt.muon_param_groups(model, lr={lr})"
    recipe = f"{groups}\noptimizer = altopt.Muon(groups, lr={{lr}} / {_RATE_OVER_ADAMWS}, state_bits={bits})"
    width = "fp32" if bits == 32 else f"{bits}bit"
    return Method(
        f"muon-{width}",
        f"Muon with {width.replace('bit', '-bit')} momentum",
        partial(_muon, bits),
        default=default,
        rates=Rates(8e-3, 4e-4),
        recipe=recipe if bits < 32 else None,
    )


METHODS = [_method(32, default=False), _method(8, default=False), _method(4)]
