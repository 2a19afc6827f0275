"""Training one method on a task, and measuring it."""

import time
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from tqdm import tqdm

from altopt.cli.errors import first_line
from altopt.cli.plugins import Method, Setup, Training
from altopt.cli.task import Task

_CURVE_POINTS = 6


@dataclass
class Result:
    method: Method
    curve: dict[int, float] = field(default_factory=dict)
    """Held-out loss by step, from step 0."""
    step_ms: float | None = None
    optimizer_ms: float | None = None
    state_bytes: int | None = None
    backend: str | None = None
    error: str | None = None
    """Why the method cannot train this model."""

    @property
    def loss(self) -> float:
        return self.curve[max(self.curve)]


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


def train(method: Method, task: Task, *, curve: bool) -> tuple[Result, nn.Module]:
    """With `curve`, the held-out loss is also taken along the way."""
    torch.manual_seed(0)
    batches, spares = torch.Generator().manual_seed(1), torch.Generator().manual_seed(2)
    setup = Setup(task.fresh_model(), task.width, task.lr, task.steps, lambda: task.corpus.draw(spares))
    try:
        training = method.prepare(setup)
    except (TypeError, ValueError) as reason:
        return Result(method, error=first_line(reason)), setup.model
    result = Result(method, {0: _held_out_loss(setup, task)})
    whole, inside = _Stopwatch(task.device), _Stopwatch(task.device)
    for optimizer in training.optimizers:
        optimizer.register_step_pre_hook(inside.start)
        optimizer.register_step_post_hook(inside.stop)
    peak_rates = [(group, group["lr"]) for optimizer in training.optimizers for group in optimizer.param_groups]
    points = _CURVE_POINTS if curve else 1
    measured_at = {task.steps * point // points for point in range(1, points + 1)}
    untimed = min(2, task.steps - 1)  # The first steps allocate, and on a GPU compile.
    for step in tqdm(range(1, task.steps + 1), method.name, leave=False, unit="step", disable=None):
        for group, peak in peak_rates:
            group["lr"] = peak * _rate_factor(step, task.steps)
        ids = task.corpus.draw(batches)
        whole.start()
        training.step(ids)
        whole.stop()
        if step == untimed:
            whole.seconds = inside.seconds = 0.0
        if step in measured_at:
            result.curve[step] = _held_out_loss(setup, task)
    result.step_ms = 1e3 * whole.seconds / (task.steps - untimed)
    result.optimizer_ms = 1e3 * inside.seconds / (task.steps - untimed) or None
    result.state_bytes = sum(map(_state_bytes, training.optimizers))
    result.backend = _backend(training)
    return result, setup.model


def _rate_factor(step: int, steps: int) -> float:
    """Up over the first tenth of the run, and down over the last three tenths."""
    return min(1.0, step / (0.1 * steps), (steps + 1 - step) / (0.3 * steps))


@torch.no_grad()
def _held_out_loss(setup: Setup, task: Task) -> float:
    setup.model.eval()
    held_out = task.corpus.held_out
    total = sum(setup.loss(ids).item() * len(ids) for ids in held_out.split(task.corpus.batch_size))
    setup.model.train()
    return total / len(held_out)


def _state_bytes(optimizer: Optimizer) -> int:
    values = (value for state in optimizer.state.values() for value in state.values())
    return sum(value.nbytes for value in values if isinstance(value, Tensor))


def _backend(training: Training) -> str | None:
    return training.backend() if training.backend else getattr(training.optimizers[0], "backend", "torch")
