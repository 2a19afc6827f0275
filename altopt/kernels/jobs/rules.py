"""The numbers that say how to update, shared by all operations that do."""

import math
from typing import NamedTuple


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

    @classmethod
    def at_step(
        cls, step: int, betas: tuple[float, float], eps: float, *, correct: bool, torch_eps: bool
    ) -> "AdamRule":
        """With `torch_eps`, `eps` is added to the bias-corrected `√V`, as in `torch.optim.AdamW`."""
        beta1, beta2 = float(betas[0]), float(betas[1])
        if not correct:
            return cls(beta1, beta2, eps, 1.0)
        root = math.sqrt(1 - beta2**step)
        return cls(beta1, beta2, eps * root if torch_eps else eps, root / (1 - beta1**step))


class WeightRule(NamedTuple):
    """`W ← (W − lr · direction) · keep`. bf16 rounds stochastically if asked; fp16 rounds to nearest and saturates."""

    lr: float
    keep: float
    stochastic: bool
