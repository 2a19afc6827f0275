"""Training one method on a task, and measuring it."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from tqdm import tqdm

from altopt.cli.corpus import scored_in, summed_loss
from altopt.cli.errors import first_line
from altopt.cli.method import Method
from altopt.cli.methods import BASELINE
from altopt.cli.task import Task

_CURVE_POINTS = 6


class Point(NamedTuple):
    step: int
    seconds: float
    """The time of all steps so far, without the evaluations."""
    loss: float


@dataclass
class Result:
    method: Method
    lr: float | None = None
    rank: int | None = None
    curve: list[Point] = field(default_factory=list)
    """The held-out losses, from step 0."""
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
    model, setup, steps = task.load_model(), method.setup(task.options, task.width), len(task.corpus.steps)
    torch.manual_seed(0)
    try:
        training = method.prepare(model, setup)
    except (TypeError, ValueError) as reason:
        return Result(method, error=first_line(reason))
    result = Result(method, setup.lr, setup.rank, [Point(0, 0.0, _held_out_loss(model, task))])
    whole, inside = _Stopwatch(task.device), _Stopwatch(task.device)
    for optimizer in training.optimizers:
        optimizer.register_step_pre_hook(inside.start)
        optimizer.register_step_post_hook(inside.stop)
    peak_rates = [(group, group["lr"]) for optimizer in training.optimizers for group in optimizer.param_groups]
    points = _CURVE_POINTS if curve else 1
    measured_at = {steps * point // points for point in range(1, points + 1)}
    first_steps, first_seconds = min(2, steps - 1), 0.0  # They allocate, refresh, and on a GPU compile.
    for step in tqdm(range(1, steps + 1), method.name, leave=False, unit="step", disable=None):
        for group, peak in peak_rates:
            group["lr"] = peak * _rate_factor(step, steps)
        batches = [task.corpus.batch(numbers, task.device) for numbers in task.corpus.steps[step - 1]]
        whole.start()
        training.step(batches)
        whole.stop()
        if step == first_steps:
            first_seconds, inside.seconds = whole.seconds, 0.0
        if step in measured_at:
            result.curve.append(Point(step, whole.seconds, _held_out_loss(model, task)))
    result.step_ms = 1e3 * (whole.seconds - first_seconds) / (steps - first_steps)
    result.optimizer_ms = 1e3 * inside.seconds / (steps - first_steps) or None
    result.state_bytes = sum(tensor.nbytes for each in training.optimizers for tensor in state_tensors(each))
    result.backend = getattr(training.optimizers[0], "backend", "torch")
    if method.name == BASELINE.name and not task.pretrained:
        result.weights = model.cpu().state_dict()
    return result


def _rate_factor(step: int, steps: int) -> float:
    """Up over the first tenth of the run, and down over the last three tenths."""
    return min(1.0, step / (0.1 * steps), (steps + 1 - step) / (0.3 * steps))


@torch.no_grad()
def _held_out_loss(model: nn.Module, task: Task) -> float:
    batches = [task.corpus.batch(each, task.device) for each in task.corpus.held_out.split(task.corpus.steps.shape[2])]
    model.eval()
    total = sum(summed_loss(model, batch.ids, batch.labels).item() for batch in batches)
    model.train()
    return total / scored_in(batches)


def state_tensors(optimizer: Optimizer) -> list[Tensor]:
    return [value for state in optimizer.state.values() for value in state.values() if isinstance(value, Tensor)]
