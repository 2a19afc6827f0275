"""The figure of `altopt compare --plot`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from altopt.cli.errors import UsageError
from altopt.cli.method import Section
from altopt.cli.training import Result

_MARKERS = "osD^v<>pXP"


def check_format(path: Path) -> None:
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes().keys() - {"pgf"}:  # That needs TeX.
        raise UsageError(f"cannot plot to {path}: end the name in .png, .svg or .pdf")


def draw(finished: Sequence[Result], pretrained: str | None) -> Figure:
    """A row for each task: the loss against the time of training, and the final loss against the peak memory."""
    by_task: dict[str, list[Result]] = {}
    for result in finished:
        backwards = "Adapters on the trained model, writing backwards" * (result.method.section is Section.ADAPTERS)
        by_task.setdefault(pretrained or backwards or "A small transformer", []).append(result)
    figure = Figure(figsize=(12, 4.5 * len(by_task)), dpi=120, layout="constrained")
    rows = figure.subplots(len(by_task), 2, squeeze=False)
    for (curves, memory), (title, results) in zip(rows, by_task.items(), strict=True):
        for result, style in zip(results, _styles(results), strict=True):
            _, seconds, losses = zip(*result.curve, strict=True)
            curves.plot(seconds, losses, **style)
            megabytes = float("nan") if result.peak_bytes is None else result.peak_bytes / 1e6
            memory.plot(megabytes, losses[-1], label=result.method.name, **style)
        curves.set(xlabel="training time (s)", ylabel=f"held-out loss per {'token' if pretrained else 'byte'}")
        curves.set_title(title, loc="left", parse_math=False)
        memory.set(xlabel="peak memory (MB)", ylabel="final held-out loss")
        memory.set_title("Lower left is better", loc="left")
        memory.margins(y=0.1)
        memory.set_xlim(0, 1.05 * memory.get_xlim()[1])
        memory.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, labelspacing=1)
        for axes in (curves, memory):
            axes.grid(alpha=0.3)
    return figure


def _styles(results: Sequence[Result]) -> list[dict[str, Any]]:
    """Methods often train alike. Each line is thinner than those under it, and each marker is smaller and hollow."""
    return [
        {
            "color": f"C{index % 10}",
            "linewidth": 0.8 + above * min(1.0, 4.5 / len(results)),
            "marker": _MARKERS[index % len(_MARKERS)],
            "markersize": 5 + above * min(2.0, 10 / len(results)),
            "markerfacecolor": "none",
        }
        for index, above in enumerate(reversed(range(len(results))))
    ]
