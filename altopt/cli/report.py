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
    ("", "", "held-out", "step", "optimizer", "state", ""),
    ("method", "", "loss", "ms", "ms", "MB", "backend"),
)
_ALIGNMENT = "<<>>>><"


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
    device: str
    results: list[Result] = field(default_factory=list)

    @classmethod
    def of(cls, task: Task, model_name: str | None, source: str) -> "Run":
        threads = torch.get_num_threads()
        on_cpu = f"the CPU ({threads} thread{'s' * (threads > 1)})"
        return cls(
            model=model_name or "a small transformer",
            pretrained=model_name is not None,
            weights=sum(param.numel() for param in task.model.parameters()),
            data=source,
            token=task.token,
            steps=task.steps,
            batch_size=task.corpus.batch_size,
            sequence_length=task.corpus.train.shape[1],
            device=torch.cuda.get_device_name(task.device) if task.device.type == "cuda" else on_cpu,
        )

    def finished(self) -> list[Result]:
        return [result for result in self.results if result.error is None]

    def has_own_task(self, section: Section) -> bool:
        """Whether this section's losses cannot be compared with those of the others."""
        return section is Section.ADAPTERS and not self.pretrained

    def introduction(self) -> str:
        return textwrap.fill(
            f"{'Fine-tuning' if self.pretrained else 'Training'} {self.model} ({self.weights / 1e6:.1f} M weights) "
            f"on {self.data} with each method: {self.steps} steps on the same batches of {self.batch_size} x "
            f"{self.sequence_length} {self.token}s, on {self.device}.",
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
        starts = [f" (loss at the start: {result.curve[0]:.3f})" for result in results if result.error is None]
        heading = section.value + (starts[0] if starts else "")
        if self.has_own_task(section):
            heading += ". The model that AdamW trained learns to write backwards: compare these rows only to each other"
        return heading

    def _legend(self) -> str:
        return (
            f"Loss is cross-entropy per {self.token} on unseen text; lower is better. Step is the mean time of a whole "
            "training step, and optimizer is the part of it spent updating weights. State is the optimizer's memory; "
            "activations, which local learning saves on, are not counted. "
            "This is one short run with one seed and fixed rates, so small differences in loss mean little"
            + ("." if self.pretrained else ", and at this size overhead dominates the times.")
        )

    def json(self) -> str:
        settings = {key: value for key, value in asdict(self).items() if key != "results"}
        return json.dumps(settings | {"results": list(map(_record, self.results))}, indent=2)


def _cells(result: Result) -> tuple[str, ...]:
    megabytes = None if result.state_bytes is None else result.state_bytes / 1e6
    numbers = ((result.loss, 3), (result.step_ms, 1), (result.optimizer_ms, 2), (megabytes, 2))
    shown = ("-" if number is None else f"{number:.{digits}f}" for number, digits in numbers)
    return result.method.name, result.method.summary, *shown, result.backend or "-"


def _record(result: Result) -> dict[str, object]:
    record: dict[str, object] = {"method": result.method.name, "section": result.method.section.name.lower()}
    if result.error:
        return record | {"error": result.error}
    curve = [{"step": step, "loss": loss if math.isfinite(loss) else None} for step, loss in result.curve.items()]
    return record | {
        "held_out_loss": curve[-1]["loss"],
        "step_ms": result.step_ms,
        "optimizer_ms": result.optimizer_ms,
        "state_bytes": result.state_bytes,
        "backend": result.backend,
        "curve": curve,
    }
