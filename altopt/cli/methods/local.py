"""Forward-Forward and Synthetic Gradients."""

from functools import partial
from typing import Any

import altopt
from altopt.cli.plugins import Method, Rates, Section, Setup, Training
from altopt.local.splitting import split_model
from altopt.models.kinds import is_pretrained_model


def _training(method_class: Any, setup: Setup, config: dict[str, Any]) -> Training:
    if setup.accumulate > 1:
        raise ValueError("each block steps on every batch, so it cannot --accumulate")
    if setup.checkpointing:
        raise ValueError("it holds one block's activations at a time, so it has no use for --checkpointing")
    method = method_class(setup.model, config)
    return Training(lambda batches: method.step({"input_ids": batches[0]}), method.optimizers)


def _forward_forward(setup: Setup) -> Training:
    config = {"threshold": "auto", "centered": True, "weight_decay": 0.0}
    rates = {"learning_rate": setup.lr, "head_learning_rate": 16 * setup.lr}
    return _training(altopt.ForwardForward, setup, config | rates)


def _synthetic_gradients(synthesizer: str, setup: Setup, **others: Any) -> Training:
    config = {"synthesizer": synthesizer, "main_learning_rate": setup.lr, "weight_decay": 0.0}
    if synthesizer != "head":  # These have nothing to start from, and must learn fast.
        config["synth_learning_rate"] = 1e-3
    return _training(altopt.SyntheticGradients, setup, config | others)


def _in_two_stages(setup: Setup) -> Training:
    blocks = len(split_model(setup.model)[0].blocks)
    # A pretrained head reads the middle of its model badly, and following that at full speed undoes the model.
    scale = 0.003 if is_pretrained_model(setup.model) else 1.0
    return _synthetic_gradients("head", setup, blocks_per_stage=-(-blocks // 2), prediction_rate_scale=scale)


_row = partial(Method, section=Section.LOCAL)
METHODS = [
    _row("synthetic-head", "gradients predicted with the model's head", partial(_synthetic_gradients, "head")),
    _row(
        "synthetic-halves",
        "the same, in two stages of blocks",
        _in_two_stages,
        default=False,
        rates=Rates(pretrained=4e-4),
    ),
    _row("synthetic-mlp", "gradients predicted by a small MLP", partial(_synthetic_gradients, "mlp"), default=False),
    _row("synthetic-label", "that MLP also sees the next token", partial(_synthetic_gradients, "label"), default=False),
    _row("forward-forward", "blocks tell real text from shuffled", _forward_forward, rates=Rates(1e-3, 2.5e-5)),
]
