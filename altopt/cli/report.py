"""The results of `altopt compare`, as a table and as JSON."""

import json
import math
import textwrap
from dataclasses import asdict, dataclass, field

import torch

from altopt.cli.plugins import Section
from altopt.cli.task import Task
from altopt.cli.training import Result

_WIDTH = 110
_HEADINGS = (
    ("", "", "held-out", "time", "peak", "step", "optimizer", "state", ""),
    ("method", "", "loss", "s", "MB", "ms", "ms", "MB", "backend"),
)
_ALIGNMENT = "<<>>>>>><"


@dataclass
class Run:
    model: str
    pretrained: bool
    weights: int
    data: str
    token: str
    steps: int
    batch_size: int
    sequence_length: int
    accumulate: int
    checkpointing: bool
    seed: int
    dtype: str
    device: str
    results: list[Result] = field(default_factory=list)

    @classmethod
    def of(cls, task: Task, source: str) -> "Run":
        threads = torch.get_num_threads()
        on_cpu = f"the CPU ({threads} thread{'s' * (threads > 1)})"
        return cls(
            model=task.pretrained or "a small transformer",
            pretrained=task.pretrained is not None,
            weights=task.size,
            data=source,
            token="token" if task.pretrained else "byte",
            steps=task.steps,
            batch_size=task.corpus.batch_size,
            sequence_length=task.corpus.train.shape[1],
            accumulate=task.accumulate,
            checkpointing=task.checkpointing,
            seed=task.seed,
            dtype=str(task.dtype).removeprefix("torch."),
            device=torch.cuda.get_device_name(task.device) if task.device.type == "cuda" else on_cpu,
        )

    def finished(self) -> list[Result]:
        return [result for result in self.results if result.error is None]

    def has_own_task(self, section: Section) -> bool:
        """Whether this section's losses cannot be compared with those of the others."""
        return section is Section.ADAPTERS and not self.pretrained

    def introduction(self) -> str:
        accumulation = f", {self.accumulate} to a step" * (self.accumulate > 1)
        checkpointing = " with activation checkpointing" * self.checkpointing
        return textwrap.fill(
            f"{'Fine-tuning' if self.pretrained else 'Training'} {self.model} ({self.weights / 1e6:.1f} M weights) "
            f"on {self.data} with each method: {self.steps} steps on the same batches of {self.batch_size} x "
            f"{self.sequence_length} {self.token}s{accumulation}, in {self.dtype}{checkpointing}, on {self.device}.",
            _WIDTH,
        )

    def table(self) -> str:
        rows = [*_HEADINGS, *map(_cells, self.finished())]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

        def line(cells: tuple[str, ...]) -> str:
            padded = (f"{cell:{side}{width}}" for cell, side, width in zip(cells, _ALIGNMENT, widths, strict=True))
            return ("  " + "  ".join(padded)).rstrip()

        lines = list(map(line, _HEADINGS))
        for section in Section:
            results = [result for result in self.results if result.method.section is section]
            if results:
                lines += [*textwrap.wrap(self._heading(section, results), _WIDTH)]
                for result in results:
                    skipped = f"  {result.method.name:{widths[0]}}  skipped: {result.error}"
                    lines.append(skipped if result.error else line(_cells(result)))
                lines.append("")
        return "\n".join([*lines, textwrap.fill(self._legend(), _WIDTH)])

    def _heading(self, section: Section, results: list[Result]) -> str:
        starts = [f" (loss at the start: {result.curve[0].loss:.3f})" for result in results if result.error is None]
        heading = section.value + (starts[0] if starts else "")
        if self.has_own_task(section):
            heading += ". The model that AdamW trained learns to write backwards: compare these rows only to each other"
        return heading

    def _legend(self) -> str:
        return (
            f"Loss is cross-entropy per {self.token} on unseen text; lower is better. Time is that of all the steps, "
            "and peak is the most memory that the job held: weights, gradients, activations and state. Step is the "
            "mean after the first two, and optimizer is the part of it spent updating weights. State is the "
            "optimizer's own memory. "
            "This is one short run with one --seed and fixed rates, so small differences in loss mean little"
            + ("." if self.pretrained else ", and at this size overhead dominates time and peak.")
        )

    def json(self) -> str:
        settings = {key: value for key, value in asdict(self).items() if key != "results"}
        return json.dumps(settings | {"results": list(map(_record, self.results))}, indent=2)


def progress(result: Result) -> str:
    if result.error:
        return f"{result.method.name}: skipped: {result.error}"
    rank = f" and rank {result.rank}" if result.rank else ""
    return f"{result.method.name}: held-out loss {result.loss:.3f}, at rate {result.lr:g}{rank}"


def _cells(result: Result) -> tuple[str, ...]:
    peak, state = (None if size is None else size / 1e6 for size in (result.peak_bytes, result.state_bytes))
    job = ((result.loss, 3), (result.seconds, 1), (peak, 0))
    numbers = (*job, (result.step_ms, 1), (result.optimizer_ms, 2), (state, 2))
    shown = ("-" if number is None else f"{number:.{digits}f}" for number, digits in numbers)
    return result.method.name, result.method.summary, *shown, result.backend or "-"


def _record(result: Result) -> dict[str, object]:
    record: dict[str, object] = {"method": result.method.name, "section": result.method.section.name.lower()}
    if result.error:
        return record | {"error": result.error}
    curve = [point._asdict() | ({} if math.isfinite(point.loss) else {"loss": None}) for point in result.curve]
    return record | {
        "lr": result.lr,
        "rank": result.rank,
        "held_out_loss": curve[-1]["loss"],
        "seconds": result.seconds,
        "peak_bytes": result.peak_bytes,
        "step_ms": result.step_ms,
        "optimizer_ms": result.optimizer_ms,
        "state_bytes": result.state_bytes,
        "backend": result.backend,
        "curve": curve,
    }
