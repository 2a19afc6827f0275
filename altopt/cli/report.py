"""The results of `altopt compare`, as a table and as JSON."""

import argparse
import json
import math
import textwrap
from collections.abc import Sequence

import torch

from altopt.cli.method import Section
from altopt.cli.task import DTYPES, Task
from altopt.cli.training import Result

WIDTH = 110
_HEADINGS = (
    ("", "", "held-out", "time", "peak", "step", "optimizer", "state", ""),
    ("method", "", "loss", "s", "MB", "ms", "ms", "MB", "backend"),
)
_DIGITS = {"held_out_loss": 3, "seconds": 1, "peak_bytes": 0, "step_ms": 1, "optimizer_ms": 2, "state_bytes": 2}
_ALIGNMENT = "<<>>>>>><"
_LEGEND = (
    "Loss is cross-entropy per scored {} on unseen text; lower is better. Time is that of all the steps, and peak is "
    "the most memory that the job held: weights, gradients, activations and state. Step is the mean after the first "
    "two, and optimizer is the part of it spent updating weights. State is the optimizer's own memory. This is one "
    "short run with one --seed and fixed rates, so small differences in loss mean little{}."
)


def settings(task: Task) -> dict[str, object]:
    threads, (steps, accumulate, batch_size) = torch.get_num_threads(), task.corpus.steps.shape
    on_cpu = f"the CPU ({threads} thread{'s' * (threads > 1)})"
    return {
        "model": task.options.model or "a small transformer",
        "pretrained": task.pretrained,
        "weights": task.weight_count,
        "data": task.source,
        "token": "token" if task.pretrained else "byte",
        "steps": steps,
        "batch_size": batch_size,
        "sequence_length": task.corpus.rows.shape[2],
        "accumulate": accumulate,
        "checkpointing": task.options.checkpointing,
        "seed": task.options.seed,
        "dtype": str(DTYPES[task.options.dtype]).removeprefix("torch."),
        "device": torch.cuda.get_device_name(task.device) if task.device.type == "cuda" else on_cpu,
    }


def manner(options: argparse.Namespace) -> str:
    """Words for the options that `compare` and `plan` share."""
    accumulation = f", {options.accumulate} to a step" * (options.accumulate > 1)
    dtype = str(DTYPES[options.dtype]).removeprefix("torch.")
    return f"{accumulation}, in {dtype}" + " with activation checkpointing" * options.checkpointing


def introduction(task: Task) -> str:
    words = (
        "{verb} {model} ({millions:.1f} M weights) on {data} with each method: {steps} steps on the same batches of "
        "{batch_size} x at most {sequence_length} {token}s{manner}, on {device}."
    )
    verb = "Fine-tuning" if task.pretrained else "Training"
    filled = words.format(verb=verb, millions=task.weight_count / 1e6, manner=manner(task.options), **settings(task))
    return textwrap.fill(filled, WIDTH)


def table(task: Task, results: Sequence[Result]) -> str:
    rows = [*_HEADINGS, *(_cells(result) for result in results if not result.error)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def line(cells: tuple[str, ...]) -> str:
        padded = (f"{cell:{side}{width}}" for cell, side, width in zip(cells, _ALIGNMENT, widths, strict=True))
        return ("  " + "  ".join(padded)).rstrip()

    lines = list(map(line, _HEADINGS))
    for section in dict.fromkeys(result.method.section for result in results):
        members = [result for result in results if result.method.section is section]
        starts = (f" (loss at the start: {result.curve[0].loss:.3f})" for result in members if not result.error)
        heading = section.value + next(starts, "")
        if section is Section.ADAPTERS and not task.pretrained:
            heading += ". The model that AdamW trained learns to write backwards: compare these rows only to each other"
        lines += textwrap.wrap(heading, WIDTH)
        for result in members:
            skipped = f"  {result.method.name:{widths[0]}}  skipped: {result.error}"
            lines.append(skipped if result.error else line(_cells(result)))
        lines.append("")
    caveat = ", and at this size overhead dominates time and peak" * (not task.pretrained)
    return "\n".join([*lines, textwrap.fill(_LEGEND.format(settings(task)["token"], caveat), WIDTH)])


def as_json(task: Task, results: Sequence[Result]) -> str:
    return json.dumps(settings(task) | {"results": list(map(_record, results))}, indent=2) + "\n"


def progress(result: Result) -> str:
    rank = " and rank {rank}" * bool(result.figures.get("rank"))
    outcome = "skipped: {error}" if result.error else "held-out loss {held_out_loss:.3f}, at rate {lr:g}" + rank
    return f"{result.method.name}: {outcome.format(error=result.error, **result.figures)}"


def _cells(result: Result) -> tuple[str, ...]:
    figures = {**result.figures, "peak_bytes": result.peak_bytes}
    scaled = ((figures[name], 1e6 if name.endswith("bytes") else 1, digits) for name, digits in _DIGITS.items())
    shown = ("-" if number is None else f"{number / unit:.{digits}f}" for number, unit, digits in scaled)
    return result.method.name, result.method.summary, *shown, figures["backend"] or "-"


def _record(result: Result) -> dict[str, object]:
    record: dict[str, object] = {"method": result.method.name, "section": result.method.section.name.lower()}
    if result.error:
        return record | {"error": result.error}
    curve = [point._asdict() | ({} if math.isfinite(point.loss) else {"loss": None}) for point in result.curve]
    return record | dict(result.figures, held_out_loss=curve[-1]["loss"], peak_bytes=result.peak_bytes, curve=curve)
