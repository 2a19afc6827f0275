"""`altopt compare`: train one model with each method."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from importlib import import_module

import torch

from altopt.cli import report
from altopt.cli.errors import UsageError, require_extra
from altopt.cli.jobs import run_job
from altopt.cli.method import Method, Section
from altopt.cli.methods import BASELINE, FAMILIES, METHODS, SHORT_LIST, USUAL
from altopt.cli.task import Task, built_in_task, pretrained_task
from altopt.cli.training import Result
from altopt.kernels.lora.spec import MAX_RANK


def compare(options: argparse.Namespace) -> int:
    methods = _chosen_methods(options.methods or (SHORT_LIST if options.model else USUAL))
    if options.rank and not any(method.rank for method in methods):
        raise UsageError("--rank is for GaLore and LoRA, and neither is among the methods")
    scaled = [method.name for method in methods if 'method="scaled' in getattr(method.prepare, "template", "")]
    if scaled and (options.rank or 0) > MAX_RANK:
        raise UsageError(f"--rank {options.rank} is above the {MAX_RANK} that {scaled[0]} can take")
    _check_outputs(options)
    device = torch.device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and not torch.cuda.is_available():
        raise UsageError("--device cuda: torch sees no GPU")
    if options.encoding and not options.data:
        raise UsageError("--encoding describes the file of --data, and none is given")
    task = (pretrained_task if options.model else built_in_task)(options, device)
    print(report.introduction(task), end="\n\n", flush=True)
    results = []
    for result in _results(methods, task):
        results.append(result)
        print(f"[{len(results)}/{len(methods)}] {report.progress(result)}", file=sys.stderr, flush=True)
    print("\n" + report.table(task, results))
    finished = [result for result in results if not result.error]
    try:
        if options.json:
            options.json.write_text(report.as_json(task, results), encoding="utf-8")
        if options.plot and finished:
            import_module("altopt.cli.plot").draw(finished, options.model).savefig(options.plot)
    except OSError as error:
        raise UsageError(f"cannot write the results: {error}") from error
    if not finished:
        raise UsageError("none of these methods can train this model")
    return 0


def _results(methods: list[Method], task: Task) -> Iterator[Result]:
    """Adapters need a trained model, and something new for it to learn: the built-in one gets its text backwards."""
    baseline = None
    for method in methods:
        if task.pretrained or method.section is not Section.ADAPTERS:
            yield (result := run_job(method, task))
            if method is BASELINE and task.options.lr is None:  # Adapters start from one model, whatever their rate.
                baseline = result
            continue
        at_its_own_rate = argparse.Namespace(**vars(task.options) | {"lr": None, "plot": None, "json": None})
        baseline = baseline or run_job(BASELINE, task._replace(options=at_its_own_rate))
        if baseline.weights is None:
            yield Result(method, error=f"AdamW could not train the model for it: {baseline.error}")
        else:
            yield run_job(method, task._replace(weights=baseline.weights, corpus=task.corpus.backwards()))


def _chosen_methods(words: Sequence[str]) -> list[Method]:
    """The methods, in the table's order. A family's name stands for all its methods."""
    meanings = {"all": METHODS} | FAMILIES | {method.name: [method] for method in METHODS}
    names = " ".join(words).replace(",", " ").split() or [""]
    for name in names:
        if name not in meanings:
            raise UsageError(f"unknown method {name!r}; choose from {', '.join(meanings)}")
    return [method for method in METHODS if any(method in meanings[name] for name in names)]


def _check_outputs(options: argparse.Namespace) -> None:
    """This comes before training, so that no run is lost to a mistyped path."""
    taken = [options.data.resolve()] if options.data else []
    for path in filter(None, (options.json, options.plot)):
        if path.resolve() in taken:
            raise UsageError(f"{path} is named twice, and would be overwritten")
        taken.append(path.resolve())
        try:
            existed = path.exists()
            path.open("ab").close()
            if not existed:
                path.unlink()
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from error
    if options.plot:
        require_extra("matplotlib", "plot", "--plot")
        import_module("altopt.cli.plot").check_format(options.plot)
