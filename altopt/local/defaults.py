"""The settings that a user leaves out. `traits` is None for a classifier.

A language model's rates fall with its width, since Adam moves a layer's output by its rate times its inputs' number.
"""

import math
from typing import Any

from altopt.local.config import ForwardForwardConfig, SyntheticGradientsConfig
from altopt.local.traits import Traits

Values = dict[str, Any]
_CLASSIFIER_RATE = 1e-3
_SMALL_INPUT = 0.15
"""Embeddings start near 0.02 in a Llama or GPT-2, and at 1 in torch. Blocks soon drown the small ones."""
_PRETRAINED_RATE = 0.3
"""It is divided by the width."""
_PRETRAINED_SHARE = 0.003
"""The share of that rate for blocks that get no true gradient. Following another at full speed undoes the model."""


def forward_forward(given: ForwardForwardConfig, traits: Traits | None) -> Values:
    is_relative = given.threshold in (None, "auto")
    if traits is None:
        rate = _CLASSIFIER_RATE
        head_rate = rate if given.learning_rate is None else given.learning_rate
    elif traits.is_pretrained:
        head_rate = _PRETRAINED_RATE / traits.width
        rate = _PRETRAINED_SHARE * head_rate
    else:
        head_rate = 1.5 / traits.width
        rate = (0.1 if is_relative and traits.input_size >= _SMALL_INPUT else 0.006) / traits.width
    return {
        "blocks_per_stage": 1,
        "threshold": "auto",
        "centered": is_relative and traits is not None,
        "learning_rate": rate,
        "head_learning_rate": head_rate,
    }


def synthetic_gradients(given: SyntheticGradientsConfig, traits: Traits | None) -> Values:
    kind = given.synthesizer or ("label" if traits is None else "head")
    blocks_per_stage, scale = 1, _rate_scale(kind, traits is None)
    if traits is None:
        rate, synth_rate = _CLASSIFIER_RATE, 3e-3
    else:
        rate, synth_rate = (0.5 if traits.input_size >= _SMALL_INPUT else 0.15) / traits.width, 1e-3
        if traits.is_pretrained:
            rate, scale = _PRETRAINED_RATE / traits.width, _PRETRAINED_SHARE
        if given.synthesizer is None:
            # "head" runs the head for each stage. Shapes alone decide, so that a resumed run finds the same stages.
            blocks_per_stage = max(1, min(traits.head_in_blocks, math.ceil(traits.blocks / 2)))
    return {
        "blocks_per_stage": blocks_per_stage,
        "synthesizer": kind,
        "main_learning_rate": rate,
        "synth_learning_rate": 1e-4 if kind == "head" else synth_rate,  # The others have nothing to start from.
        "prediction_rate_scale": scale,
    }


def _rate_scale(kind: str, is_classifier: bool) -> float:
    """Adam takes full steps on however weak a prediction, so the weaker synthesizers need a lower rate.

    States of format 1 were made under these values too.
    """
    return {"mlp": 0.01, "label": 1.0 if is_classifier else 0.03, "head": 1.0}[kind]


def forward_forward_of_format_1(given: ForwardForwardConfig, traits: Traits | None) -> Values:
    """A state of format 1 does not hold the defaults that it was made under."""
    rate = 1e-4 if given.learning_rate is None else given.learning_rate
    rates = {"learning_rate": rate, "head_learning_rate": rate}
    return {"blocks_per_stage": 1, "threshold": 2.0, "centered": False} | rates


def synthetic_gradients_of_format_1(given: SyntheticGradientsConfig, traits: Traits | None) -> Values:
    """Of those defaults, such a state holds only the synthesizer."""
    kind = given.synthesizer or "mlp"
    rates = {"main_learning_rate": 1e-5, "synth_learning_rate": 1e-4}
    scale = _rate_scale(kind, traits is None)
    return {"blocks_per_stage": 1, "synthesizer": kind, "prediction_rate_scale": scale} | rates
