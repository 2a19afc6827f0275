"""Local learning: training a language model or a classifier in stages, with no backward pass through all of it."""

from altopt.local.config import ForwardForwardConfig, SyntheticGradientsConfig
from altopt.local.forward_forward import ForwardForward
from altopt.local.synthesizers import GradientSynthesizer
from altopt.local.synthetic_gradients import SyntheticGradients

__all__ = [
    "ForwardForward",
    "ForwardForwardConfig",
    "GradientSynthesizer",
    "SyntheticGradients",
    "SyntheticGradientsConfig",
]
