"""`altopt compare`: train one model with each method."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from altopt.cli import report
from altopt.cli.errors import UsageError, require_extra
from altopt.cli.methods.adamw import BASELINE
from altopt.cli.plugins import Method, Section, methods_by_family
from altopt.cli.task import Task, built_in_task, pretrained_task
from altopt.cli.text import built_in_text, read_text
from altopt.cli.training import Result, train


def compare(options: argparse.Namespace) -> int:
    methods = _chosen_methods(options.methods)
    _check_outputs(options)
    device = torch.device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and not torch.cuda.is_available():
        raise UsageError("--device cuda: torch sees no GPU")
    if options.encoding and not options.data:
        raise UsageError("--encoding describes the file of --data, and none is given")
    source = str(options.data or "Python's language reference")
    text = read_text(options.data, options.encoding) if options.data else built_in_text()
    if options.model:
        task = pretrained_task(options.model, text, source, options.steps, device)
    else:
        task = built_in_task(text, source, options.steps, device)
    run = report.Run.of(task, options.model, source)
    print(run.introduction(), end="\n\n", flush=True)
    for result in _results(methods, task, run, curve=bool(options.plot or options.json)):
        run.results.append(result)
        outcome = f"skipped: {result.error}" if result.error else f"held-out loss {result.loss:.3f}"
        print(f"[{len(run.results)}/{len(methods)}] {result.method.name}: {outcome}", file=sys.stderr, flush=True)
    print("\n" + run.table())
    if options.json:
        options.json.write_text(run.json() + "\n", encoding="utf-8")
    if options.plot and run.finished():
        from altopt.cli.plot import save_plot

        save_plot(run, options.plot)
    if not run.finished():
        raise UsageError("none of these methods can train this model")
    return 0


def _results(methods: list[Method], task: Task, run: report.Run, *, curve: bool) -> Iterator[Result]:
    adapter_task = task if run.pretrained else None
    for method in methods:
        if method.section is Section.ADAPTERS:
            adapter_task = adapter_task or task.for_adapters(train(BASELINE, task, curve=False)[1])
            yield train(method, adapter_task, curve=curve)[0]
        elif method is BASELINE and adapter_task is None:
            result, trained = train(method, task, curve=curve)
            adapter_task = task.for_adapters(trained)
            yield result
        else:
            yield train(method, task, curve=curve)[0]


def _chosen_methods(words: list[str] | None) -> list[Method]:
    """In the table's order. A family's name stands for all its methods."""
    families = methods_by_family()
    every = [
        method for section in Section for each in families.values() for method in each if method.section is section
    ]
    if words is None:
        return [method for method in every if method.default]
    meanings = {"all": every} | families | {method.name: [method] for method in every}
    names = " ".join(words).replace(",", " ").split() or [""]
    for name in names:
        if name not in meanings:
            raise UsageError(f"unknown method {name!r}; choose from {', '.join(meanings)}")
    return [method for method in every if any(method in meanings[name] for name in names)]


def _check_outputs(options: argparse.Namespace) -> None:
    """Before training, so that no run is lost to a mistyped path."""
    outputs = [path for path in (options.json, options.plot) if path]
    taken = [options.data.resolve()] if options.data else []
    for path in outputs:
        if path.resolve() in taken:
            raise UsageError(f"{path} is named twice, and would be overwritten")
        taken.append(path.resolve())
        _check_writable(path)
    if options.plot:
        require_extra("matplotlib", "plot", "--plot")
        from altopt.cli.plot import check_format

        check_format(options.plot)


def _check_writable(path: Path) -> None:
    try:
        existed = path.exists()
        path.open("ab").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
