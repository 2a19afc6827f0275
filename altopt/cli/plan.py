"""`altopt plan`: the memory that each set-up will need, before a run."""

import argparse
import logging
import textwrap
from typing import Any, cast

import torch
from tqdm import tqdm

from altopt._compat import DataDependentError
from altopt.cli.counter import TooManyOperationsError
from altopt.cli.errors import UsageError, first_line, require_extra
from altopt.cli.method import Method, Setup, Snippet
from altopt.cli.methods import PLANNED
from altopt.cli.report import WIDTH, manner
from altopt.cli.task import DTYPES, checkpointing_method, longest_row
from altopt.cli.tracing import Job, Needs, trace

_READS_VALUES = "the model's code depends on the values of its tensors"
_STACKS = {
    "loop": "in a plain loop or the Trainer. altopt's set-ups have its fused head, and the others the model's",
    "trl": "in TRL's SFTTrainer. altopt's set-ups have its fused head, and the others TRL's",
}
_IN_FOUR_BITS = """\
# Give from_pretrained also quantization_config=transformers.BitsAndBytesConfig(
#     load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype)
"""
_MOVE_LATER = "# Move the model to its device only after these lines.\n"
_log = logging.getLogger(__name__)


def plan(options: argparse.Namespace) -> int:
    require_extra("transformers", "hf", "altopt plan")
    config, device = _config(options), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    in_trl = options.stack == "trl"
    for switch in ("checkpointing", "autocast"):  # TRL turns both on by default.
        setattr(options, switch, in_trl if getattr(options, switch) is None else getattr(options, switch))
    job = Job(config, (options.batch, options.length), DTYPES[options.dtype], device, {}, in_trl, options.autocast)
    width = config.get_text_config().hidden_size
    setups = {method: method.setup(options, width) for method in PLANNED}
    results: dict[Method, Needs | str] = {}
    for method, setup in tqdm(setups.items(), "tracing", leave=False, unit="set-up", disable=None):
        results[method] = needs = _needs(method, setup, job)
        if len(results) == 1 and isinstance(needs, str):  # What stops plain AdamW would stop the others too.
            raise UsageError(f"cannot trace {options.model!r} without its weights: {needs}")
    overhead = "library code and a fragmented heap" if device.type == "cpu" else "the CUDA context and the cache"
    introduction = (
        f"Estimates in GB for {options.model} on batches of {options.batch} x {options.length} tokens"
        f"{manner(options)}{', under bf16 autocast' * options.autocast}, on {device.type}, {_STACKS[options.stack]}. "
        "The peak is the most that is held at once, a refresh included. "
    )
    elsewhere = "Narrow weights also have their floats on the host, and need room on its disk."
    print(textwrap.fill(f"{introduction}The overhead is for {overhead}. {elsewhere}", WIDTH), end="\n\n")
    widths = [max(9, len(column) + 1) for column in Needs._fields]
    print(f"  {'set-up':18}{'rank':>5}" + "".join(map(str.rjust, Needs._fields, widths)))
    for method, needs in results.items():
        cells = () if isinstance(needs, str) else (f"{size / 1e9:.3f}" if size else "-" for size in needs)
        sizes = "".join(map(str.rjust, cells, widths)) or f"  skipped: {needs}"
        print(f"  {method.name:18}{setups[method].rank or '-':>5}{sizes}")
    if options.budget:
        peaks = {method: needs.peak for method, needs in results.items() if isinstance(needs, Needs)}
        print("\n" + _advice(peaks, setups, options))
    return 0


def _config(options: argparse.Namespace) -> Any:
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(options.model, trust_remote_code=False)
    except Exception as error:  # Each file format and the hub have errors of their own.
        raise UsageError(f"cannot load the configuration of {options.model!r}: {first_line(error)}") from error
    longest_row(config.get_text_config(), options)
    if not hasattr(config.get_text_config(), "hidden_size"):
        raise UsageError(f"{options.model!r} is not a causal language model")
    config.use_cache = config.get_text_config().use_cache = False
    return config


def _needs(method: Method, setup: Setup, job: Job, shortcut: bool = True) -> Needs | str:
    """The estimate, or the reason why there is none."""
    try:
        return trace(method, setup, job, shortcut=shortcut)
    except Exception as error:  # noqa: BLE001  A model's code may read a value, which a fake tensor lacks.
        _log.debug("%s cannot be traced", method.name, exc_info=True)
        if shortcut and not isinstance(error, TooManyOperationsError):  # A block may need more than its input.
            return _needs(method, setup, job, shortcut=False)
        return _READS_VALUES if isinstance(error, DataDependentError) else first_line(error)


def _advice(peaks: dict[Method, int], setups: dict[Method, Setup], options: argparse.Namespace) -> str:
    budget, dtype = f"{options.budget / 1e9:g} GB", DTYPES[options.dtype]
    if not (fitting := [method for method, peak in peaks.items() if peak <= options.budget]):
        smallest = min(peaks, key=peaks.__getitem__)
        ideas = {
            "--checkpointing": not options.checkpointing,
            "--dtype bfloat16": dtype is torch.float32,
            "a smaller --batch with --accumulate": options.batch > 1,
            "a shorter --length": True,
        }
        return (
            f"Nothing fits in {budget}; {smallest.name} needs the least, {peaks[smallest] / 1e9:.3g} GB. "
            f"Try {', or '.join(idea for idea, applies in ideas.items() if applies)}."
        )
    parts = [f"These fit in {budget}: {', '.join(method.name for method in fitting)}."]
    parts[0] += f"\nLoad the model with from_pretrained(..., dtype={dtype}), and then use the lines of one set-up."
    parts[0] += "\nGive the trainer optimizers=(optimizer, None)." * (options.stack == "trl")
    before = f"model.{checkpointing_method()}()\n" * options.checkpointing
    for method in fitting:
        lines = cast(Snippet, method.prepare).lines(setups[method])
        advice = _IN_FOUR_BITS * method.has_four_bits + _MOVE_LATER * method.is_narrow
        parts.append(f"# {method.name}: {method.summary}\n{advice}{before}{lines}")
    return "\n\n".join(parts)
