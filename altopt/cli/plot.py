"""The figure of `altopt compare --plot`."""

from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from altopt.cli.errors import UsageError
from altopt.cli.plugins import Section
from altopt.cli.report import Run

_LINE_STYLES = {Section.FULL: "-", Section.LOCAL: "--", Section.ADAPTERS: ":"}


def check_format(path: Path) -> None:
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise UsageError(f"cannot plot to {path}: end the name in .png, .svg or .pdf")


def save_plot(run: Run, path: Path) -> None:
    """A row for each task: the loss over the run, and the final loss against the optimizer's memory."""
    by_task = {
        title: results
        for title, own in ((run.model, False), ("adapters on the trained model, writing backwards", True))
        if (results := [result for result in run.finished() if run.has_own_task(result.method.section) == own])
    }
    figure = Figure(figsize=(12, 4 * len(by_task)), layout="constrained")
    for (curves, memory), (title, results) in zip(
        figure.subplots(len(by_task), 2, squeeze=False), by_task.items(), strict=True
    ):
        for index, result in enumerate(results):
            # The loss before training would flatten the differences after it.
            steps = list(result.curve)[len(result.curve) > 2 :]
            color, marker = f"C{index % 10}", "os^Dv"[index % 5]
            style = _LINE_STYLES[result.method.section]
            curves.plot(steps, [result.curve[step] for step in steps], style, color=color, marker=marker, markersize=4)
            megabytes = (result.state_bytes or 0) / 1e6
            memory.plot(megabytes, result.loss, marker, color=color, markersize=8, alpha=0.8, label=result.method.name)
        curves.set(xlabel="step", ylabel=f"held-out loss per {run.token}")
        curves.set_title(title[0].upper() + title[1:] if not run.pretrained else title, loc="left", parse_math=False)
        memory.set(xlabel="optimizer state (MB)", ylabel="final held-out loss")
        memory.set_title("Lower left is better", loc="left")
        memory.set_xlim(0, 1.05 * memory.get_xlim()[1])
        memory.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        for axes in (curves, memory):
            axes.grid(alpha=0.3)
    figure.savefig(path, dpi=120)
