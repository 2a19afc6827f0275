"""Training one method on a task, and measuring it."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from tqdm import tqdm

from altopt.cli.errors import first_line
from altopt.cli.methods.adamw import BASELINE
from altopt.cli.plugins import Method, Setup
from altopt.cli.task import Task
from altopt.cli.text import Corpus

_CURVE_POINTS = 6


class Point(NamedTuple):
    step: int
    seconds: float
    """Of training so far, from the first step and without the evaluations."""
    loss: float
    """On held-out text."""


@dataclass
class Result:
    method: Method
    lr: float | None = None
    rank: int | None = None
    curve: list[Point] = field(default_factory=list)
    """From step 0."""
    step_ms: float | None = None
    optimizer_ms: float | None = None
    state_bytes: int | None = None
    peak_bytes: int | None = None
    backend: str | None = None
    weights: dict[str, Tensor] | None = None
    """The built-in model as AdamW left it, for adapters to start from."""
    error: str | None = None
    """Why the method cannot train this model."""

    @property
    def loss(self) -> float:
        return self.curve[-1].loss

    @property
    def seconds(self) -> float:
        return self.curve[-1].seconds


class _Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.seconds = 0.0

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()

    def start(self, *_: object) -> None:
        self.seconds -= self._now()

    def stop(self, *_: object) -> None:
        self.seconds += self._now()


def train(method: Method, task: Task, *, curve: bool) -> Result:
    """With `curve`, the held-out loss is also taken along the way."""
    model, corpus = task.load_model(), task.corpus.to(task.device)
    torch.manual_seed(0)
    order, spares = torch.Generator().manual_seed(task.seed), torch.Generator().manual_seed(task.seed + 1)
    lr = task.lr or (method.rates.pretrained if task.pretrained else method.rates.built_in)
    rank = method.rank_for(task.width, task.rank)
    setup = Setup(model, lr, rank, task.accumulate, task.checkpointing, lambda: corpus.draw(spares))
    try:
        training = method.prepare(setup)
    except (TypeError, ValueError) as reason:
        return Result(method, error=first_line(reason))
    result = Result(method, lr, rank, [Point(0, 0.0, _held_out_loss(setup, corpus))])
    whole, inside = _Stopwatch(task.device), _Stopwatch(task.device)
    for optimizer in training.optimizers:
        optimizer.register_step_pre_hook(inside.start)
        optimizer.register_step_post_hook(inside.stop)
    peak_rates = [(group, group["lr"]) for optimizer in training.optimizers for group in optimizer.param_groups]
    points = _CURVE_POINTS if curve else 1
    measured_at = {task.steps * point // points for point in range(1, points + 1)}
    first_steps, first_seconds = min(2, task.steps - 1), 0.0  # They allocate, refresh, and on a GPU compile.
    for step in tqdm(range(1, task.steps + 1), method.name, leave=False, unit="step", disable=None):
        for group, peak in peak_rates:
            group["lr"] = peak * _rate_factor(step, task.steps)
        batches = [corpus.draw(order) for _ in range(task.accumulate)]
        whole.start()
        training.step(batches)
        whole.stop()
        if step == first_steps:
            first_seconds, inside.seconds = whole.seconds, 0.0
        if step in measured_at:
            result.curve.append(Point(step, whole.seconds, _held_out_loss(setup, corpus)))
    result.step_ms = 1e3 * (whole.seconds - first_seconds) / (task.steps - first_steps)
    result.optimizer_ms = 1e3 * inside.seconds / (task.steps - first_steps) or None
    result.state_bytes = sum(map(_state_bytes, training.optimizers))
    result.backend = getattr(training.optimizers[0], "backend", "torch")
    if method.name == BASELINE.name and not task.pretrained:
        result.weights = model.cpu().state_dict()
    return result


def _rate_factor(step: int, steps: int) -> float:
    """Up over the first tenth of the run, and down over the last three tenths."""
    return min(1.0, step / (0.1 * steps), (steps + 1 - step) / (0.3 * steps))


@torch.no_grad()
def _held_out_loss(setup: Setup, corpus: Corpus) -> float:
    setup.model.eval()
    held_out = corpus.held_out
    total = sum(setup.loss(ids).item() * len(ids) for ids in held_out.split(corpus.batch_size))
    setup.model.train()
    return total / len(held_out)


def _state_bytes(optimizer: Optimizer) -> int:
    values = (value for state in optimizer.state.values() for value in state.values())
    return sum(value.nbytes for value in values if isinstance(value, Tensor))
