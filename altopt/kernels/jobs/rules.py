"""The numbers that say how to update, shared by all operations that do."""

import functools
import math
from typing import NamedTuple

NO_PARAMETER = -1
"""The position in a job that steps no parameter, and whose numbers are therefore the same in every step."""


class Origin(NamedTuple):
    """What the random bits depend on, so that replicas, shards, backends and resumed runs draw the same."""

    position: int
    """The parameter's index in its optimizer."""
    step: int
    offset: int = 0
    """The row-major index of the job's first element in the whole tensor."""


class AdamRule(NamedTuple):
    """The direction is `correction · M / (√V + eps)`."""

    beta1: float
    beta2: float
    eps: float
    correction: float


@functools.lru_cache(maxsize=64)  # The parameters of a group are mostly at the same step.
def adam_rule(step: int, beta1: float, beta2: float, eps: float, correct_bias: bool, torch_eps: bool) -> AdamRule:
    """With `torch_eps`, `eps` is added to the bias-corrected `√V`, as in `torch.optim.AdamW`."""
    if not correct_bias:
        return AdamRule(beta1, beta2, eps, 1.0)
    root = math.sqrt(1 - beta2**step)
    return AdamRule(beta1, beta2, eps * root if torch_eps else eps, root / (1 - beta1**step))


class WeightRule(NamedTuple):
    """`W ← (W − lr · direction) · keep`. bf16 rounds stochastically if asked; fp16 rounds to nearest and saturates."""

    lr: float
    keep: float
    stochastic: bool


class StepNumbers(NamedTuple):
    """All the numbers in a parameter's jobs that a schedule or the count of steps may change."""

    step: int
    beta1: float
    beta2: float
    eps: float
    correction: float
    lr: float
    keep: float
