"""Local learning: training a causal language model block by block, with no backward pass through the whole of it."""

from altopt.local.forward_forward import ForwardForward
from altopt.local.synthesizers import GradientSynthesizer
from altopt.local.synthetic_gradients import SyntheticGradients

__all__ = ["ForwardForward", "GradientSynthesizer", "SyntheticGradients"]
