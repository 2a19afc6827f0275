"""`altopt plan`: the memory that each set-up will need, before a run."""

import argparse
import logging
import textwrap
from typing import Any

import torch
from tqdm import tqdm

from altopt._compat import DataDependentError
from altopt.cli.errors import UsageError, first_line, require_extra
from altopt.cli.plugins import Method, Section, methods_by_family
from altopt.cli.task import DTYPES, checkpointing_method
from altopt.cli.tracing import Job, Needs, trace

_COLUMNS = ("weights", "gradients", "state", "activations", "logits", "overhead", "peak")
_READS_VALUES = "the model's code depends on the values of its tensors"
_log = logging.getLogger(__name__)


def plan(options: argparse.Namespace) -> int:
    require_extra("transformers", "hf", "altopt plan")
    config = _config(options.model, options.length)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    shape = options.batch, options.length
    job = Job(config, shape, options.accumulate, options.checkpointing, DTYPES[options.dtype], device)
    every = [method for family in methods_by_family().values() for method in family if method.recipe]
    methods = sorted(every, key=lambda method: list(Section).index(method.section))
    ranks = {method: method.rank_for(config.get_text_config().hidden_size, options.rank) for method in methods}
    results: dict[Method, Needs | str] = {}
    for method in tqdm(methods, "tracing", leave=False, unit="set-up", disable=None):
        try:
            results[method] = trace(method, ranks[method], job)
        except Exception as error:  # noqa: BLE001  A model's code may read a value, which a fake tensor lacks.
            _log.debug("%s cannot be traced", method.name, exc_info=True)
            results[method] = _READS_VALUES if isinstance(error, DataDependentError) else first_line(error)
    traced = {method: needs for method, needs in results.items() if isinstance(needs, Needs)}
    if not traced:
        raise UsageError(f"cannot trace {options.model!r} without its weights: {results[methods[0]]}")
    print(_introduction(options, job), _table(results, ranks), sep="\n\n")
    if options.budget:
        print("\n" + _advice(traced, ranks, options))
    return 0


def _config(name: str, length: int) -> Any:
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # Each file format and the hub have errors of their own.
        raise UsageError(f"cannot load the configuration of {name!r}: {first_line(error)}") from error
    if length > (longest := getattr(config.get_text_config(), "max_position_embeddings", None) or length):
        raise UsageError(f"--length {length} is more than the {longest} positions of {name!r}")
    if not hasattr(config.get_text_config(), "hidden_size"):
        raise UsageError(f"{name!r} is not a causal language model")
    config.use_cache = False
    return config


def _introduction(options: argparse.Namespace, job: Job) -> str:
    accumulation = f", {job.accumulate} to a step" * (job.accumulate > 1)
    checkpointing = " with activation checkpointing" * job.checkpointing
    on_cpu = "The overhead is for library code and a fragmented heap."
    on_gpu = "Leave room for the CUDA context and for the allocator's cache."
    return textwrap.fill(
        f"Estimates in GB for {options.model} on batches of {options.batch} x {options.length} tokens{accumulation}, "
        f"in {str(job.dtype).removeprefix('torch.')}{checkpointing}, on {job.device.type}. The peak is the most that "
        f"is held at once, a refresh included. {on_cpu if job.device.type == 'cpu' else on_gpu}",
        110,
    )


def _table(results: dict[Method, Needs | str], ranks: dict[Method, int | None]) -> str:
    lines = [f"  {'set-up':18}{'rank':>5}" + "".join(f"{column:>12}" for column in _COLUMNS)]
    for method, needs in results.items():
        sizes = f"  skipped: {needs}" if isinstance(needs, str) else "".join(f"{size / 1e9:12.3f}" for size in needs)
        lines.append(f"  {method.name:18}{ranks[method] or '-':>5}{sizes}")
    return "\n".join(lines)


def _advice(traced: dict[Method, Needs], ranks: dict[Method, int | None], options: argparse.Namespace) -> str:
    budget = f"{options.budget / 1e9:g} GB"
    fitting = [method for method, needs in traced.items() if needs.peak <= options.budget]
    if not fitting:
        smallest = min(traced, key=lambda method: traced[method].peak)
        ideas = {
            "--checkpointing": not options.checkpointing,
            "--dtype bfloat16": DTYPES[options.dtype] is torch.float32,
            "a smaller --batch with --accumulate": options.batch > 1,
            "a shorter --length": True,
        }
        return (
            f"Nothing fits in {budget}; {smallest.name} needs the least, {traced[smallest].peak / 1e9:.3g} GB. "
            f"Try {', or '.join(idea for idea, applies in ideas.items() if applies)}."
        )
    parts = [f"These fit in {budget}: {', '.join(method.name for method in fitting)}."]
    for method in fitting:
        lines = str(method.recipe).format(rank=ranks[method], lr=f"{method.rates.pretrained:g}")
        checkpointing = f"model.{checkpointing_method()}()\n" * options.checkpointing
        dtype = f"model.to({DTYPES[options.dtype]})\n" * (DTYPES[options.dtype] is not torch.float32)
        parts.append(f"# {method.name}: {method.summary}\n{dtype}{checkpointing}{lines}")
    return "\n\n".join(parts)
