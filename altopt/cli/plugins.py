"""What a method gives the two commands: `methods/<name>.py` lists `METHODS`, and `checks/<name>.py` lists `CHECKS`."""

import enum
import importlib
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

_MAX_GRAD_NORM = 1.0
_NO_LABEL = -100


class Section(enum.Enum):
    """A part of the table. Its value is the heading."""

    FULL = "Training every weight by backpropagation"
    LOCAL = "Local learning: no gradient crosses between blocks"
    ADAPTERS = "Training LoRA adapters on a frozen model"


@dataclass(frozen=True)
class Setup:
    """What a method is given to train."""

    model: nn.Module
    """Its own copy, on the device, to change in place: a `TinyModel` or a Hugging Face causal LM."""
    lr: float
    """The peak learning rate: the user's, or the method's default."""
    rank: int | None
    """Likewise, for a method that has one."""
    accumulate: int
    """The batches in a step."""
    checkpointing: bool
    draw: Callable[[], Tensor]
    """A spare batch of training tokens, for probes; the order of the steps' batches is not disturbed."""

    def loss(self, ids: Tensor) -> Tensor:
        """The mean cross-entropy of each next token in a batch."""
        output = self.model(ids)
        logits = getattr(output, "logits", output).float()
        labels = nn.functional.pad(ids[:, 1:], (0, 1), value=_NO_LABEL)  # Cutting the logits would copy them.
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=_NO_LABEL)


@dataclass(frozen=True)
class Training:
    """A method that is ready to train."""

    step: Callable[[Sequence[Tensor]], object]
    """One whole step on `Setup.accumulate` batches of tokens, which are their own labels."""
    optimizers: Sequence[Optimizer]
    """All that `step` uses: their rates are scheduled, their `step` is timed, and their state is counted."""


def backpropagation(setup: Setup, optimizer: Optimizer) -> Training:
    """The ordinary step, as the Hugging Face Trainer takes it by default."""

    def step(batches: Sequence[Tensor]) -> None:
        for ids in batches:
            (setup.loss(ids) / len(batches)).backward()
        nn.utils.clip_grad_norm_(setup.model.parameters(), _MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()

    return Training(step, [optimizer])


@dataclass(frozen=True)
class Rates:
    """A method's default peak learning rates."""

    built_in: float = 4e-3
    pretrained: float = 1e-4


@dataclass(frozen=True)
class Method:
    """A row of `altopt compare`. It is pickled for the process that trains it, so it holds no lambda."""

    name: str
    """For `--methods`."""
    summary: str
    """What it is, for a newcomer, in at most 42 characters."""
    prepare: Callable[[Setup], Training]
    """A `ValueError` or `TypeError` from it is shown as the reason why the method cannot train this model."""
    section: Section = Section.FULL
    default: bool = True
    """Whether it trains the built-in model without being named."""
    short_list: bool = False
    """Whether it trains a pretrained model without being named."""
    rates: Rates = Rates()
    rank: int | Callable[[int], int] | None = None
    """The default rank, or a function that gives it from the model's width. None for a method without one."""
    highest_rank: int | None = None
    recipe: str | None = None
    """The lines that set it up for `model`, with `{rank}` and `{lr}` to fill in. `altopt plan` needs them."""

    def rank_for(self, width: int, chosen: int | None) -> int | None:
        default = self.rank(width) if callable(self.rank) else self.rank
        return default and (chosen or default)


@dataclass(frozen=True)
class Check:
    """A row of `altopt check`: a small workload whose result on each backend is held against the oracle's."""

    name: str
    run: Callable[[str, torch.device], Sequence[Tensor]]
    """Given a backend's name and a device. Draw inputs on the CPU, whose generator is seeded, and return updates or
    gradients rather than weights, whose size would hide an error."""
    tolerance: float = 1e-3
    """For each tensor, the largest `‖result − oracle‖ / ‖oracle‖`."""


def after_three_steps(optimizer: Optimizer, weights: Sequence[Tensor]) -> list[Tensor]:
    """For a check: the weights, once they have stepped on random gradients."""
    for _ in range(3):
        for weight in weights:
            weight.grad = torch.randn(weight.shape).to(weight)
        optimizer.step()
    return [weight.detach() for weight in weights]


def methods_by_family() -> dict[str, list[Method]]:
    return _discover("altopt.cli.methods", "METHODS")


def all_checks() -> list[Check]:
    return [check for checks in _discover("altopt.cli.checks", "CHECKS").values() for check in checks]


def _discover(package: str, attribute: str) -> dict[str, list[Any]]:
    names = sorted(module.name for module in pkgutil.iter_modules(importlib.import_module(package).__path__))
    return {name: list(getattr(importlib.import_module(f"{package}.{name}"), attribute)) for name in names}
