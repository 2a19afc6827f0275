"""Forward-Forward and Synthetic Gradients."""

from functools import partial
from typing import Any

import altopt
from altopt.cli.plugins import Method, Section, Setup, Training


def _training(method: Any) -> Training:
    return Training(lambda ids: method.step({"input_ids": ids}), method.optimizers)


def _forward_forward(setup: Setup) -> Training:
    config = {"threshold": "auto", "centered": True, "weight_decay": 0.0}
    rates = {"learning_rate": setup.lr / 4, "head_learning_rate": 4 * setup.lr}
    return _training(altopt.ForwardForward(setup.model, config | rates))


def _synthetic_gradients(synthesizer: str, setup: Setup) -> Training:
    config = {"synthesizer": synthesizer, "main_learning_rate": setup.lr, "weight_decay": 0.0}
    if synthesizer != "head":  # These have nothing to start from, and must learn fast.
        config["synth_learning_rate"] = 1e-3
    return _training(altopt.SyntheticGradients(setup.model, config))


_row = partial(Method, section=Section.LOCAL)
METHODS = [
    _row("synthetic-head", "gradients predicted with the model's head", partial(_synthetic_gradients, "head")),
    _row("synthetic-mlp", "gradients predicted by a small MLP", partial(_synthetic_gradients, "mlp"), default=False),
    _row("synthetic-label", "that MLP also sees the next token", partial(_synthetic_gradients, "label"), default=False),
    _row("forward-forward", "blocks tell real text from shuffled", _forward_forward),
]
