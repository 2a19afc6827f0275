"""Training one method on a task, and measuring it."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from tqdm import tqdm

from altopt.cli.corpus import scored_in, summed_loss
from altopt.cli.errors import first_line
from altopt.cli.method import Method
from altopt.cli.task import Task


class Point(NamedTuple):
    step: int
    seconds: float
    loss: float


class Result(NamedTuple):
    method: Method
    figures: Mapping[str, Any] = {}
    """They have the names that they have in the JSON."""
    curve: Sequence[Point] = ()
    weights: dict[str, Tensor] | None = None
    """The built-in model as AdamW left it, for adapters to start from."""
    error: str | None = None
    """Why the method cannot train this model."""
    peak_bytes: int | None = None


def train(method: Method, task: Task) -> Result:
    model, setup, steps = task.load_model(), method.setup(task.options, task.width), len(task.corpus.steps)
    torch.manual_seed(0)
    try:
        take_step, optimizers = method.prepare(model if method.is_narrow else model.to(task.device), setup)
    except (TypeError, ValueError) as reason:
        return Result(method, error=first_line(reason))
    model.to(task.device)
    moments: list[float] = []  # The start of a step, the start and end of each update in it, and its end.

    def note_the_time(*_: object) -> None:
        if task.device.type == "cuda":
            torch.cuda.synchronize(task.device)
        moments.append(time.perf_counter())

    for optimizer in optimizers:
        optimizer.register_step_pre_hook(note_the_time)
        optimizer.register_step_post_hook(note_the_time)
    peak_rates = [(group, group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]
    points = 6 if task.options.plot or task.options.json else 1
    curve, whole, inside = [Point(0, 0.0, _held_out_loss(model, task))], [], []
    for step in tqdm(range(1, steps + 1), method.name, leave=False, unit="step", disable=None):
        for group, peak in peak_rates:  # The rate rises over a tenth of the run, and falls over three tenths.
            group["lr"] = peak * min(1.0, step / (0.1 * steps), (steps + 1 - step) / (0.3 * steps))
        batches = [task.corpus.batch(numbers, task.device) for numbers in task.corpus.steps[step - 1]]
        moments.clear()
        note_the_time()
        take_step(batches)
        note_the_time()
        whole.append(moments[-1] - moments[0])
        inside.append(sum(moments[2:-1:2]) - sum(moments[1:-1:2]))
        if step in {steps * point // points for point in range(1, points + 1)}:
            curve.append(Point(step, sum(whole), _held_out_loss(model, task)))
    first = min(2, steps - 1)  # The first steps allocate, refresh, and on a GPU compile.
    rate = setup.lr or peak_rates[0][1]
    figures = {"lr": rate, "rank": setup.rank, "held_out_loss": curve[-1].loss, "seconds": sum(whole)}
    for name, times in (("step_ms", whole), ("optimizer_ms", inside)):
        figures[name] = 1e3 * sum(times[first:]) / (steps - first) or None
    state_bytes = sum(tensor.nbytes for optimizer in optimizers for tensor in state_tensors(optimizer))
    others = {"state_bytes": state_bytes, "backend": getattr(optimizers[0], "backend", "torch")}
    weights = model.cpu().state_dict() if method.name == "adamw" and not task.pretrained else None
    return Result(method, {**figures, **others}, curve, weights)


@torch.no_grad()
def _held_out_loss(model: nn.Module, task: Task) -> float:
    batches = [task.corpus.batch(each, task.device) for each in task.corpus.held_out.split(task.corpus.steps.shape[2])]
    model.eval()
    total = sum(summed_loss(model, batch.ids, batch.labels).item() for batch in batches)
    model.train()
    return total / scored_in(batches)


def state_tensors(optimizer: Optimizer) -> list[Tensor]:
    return [value for state in optimizer.state.values() for value in state.values() if isinstance(value, Tensor)]
