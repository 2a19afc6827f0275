"""The commands' options."""

import argparse
import contextlib
import math
import re
from functools import partial
from pathlib import Path
from typing import NoReturn

from altopt.cli.check import check
from altopt.cli.compare import compare
from altopt.cli.methods import FAMILIES, SHORT_LIST, USUAL
from altopt.cli.plan import plan
from altopt.cli.run import SUMMARY
from altopt.cli.task import DTYPES

_CHECKPOINTING = "recompute each block's activations in the backward pass"


class _OneLineParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"altopt: {message} (see {self.prog} --help)\n")


def parser() -> argparse.ArgumentParser:
    parser = _OneLineParser(prog="altopt", description="Alternative ways to train PyTorch models.")
    commands = parser.add_subparsers(title="commands", required=True)
    comparing = commands.add_parser(
        "compare",
        help="train one model with each method, and compare them",
        description="Train the same model on the same text with torch's AdamW and with each of altopt's methods.",
        epilog=_method_list(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    comparing.set_defaults(run=compare)
    add = comparing.add_argument
    add("--steps", type=_count, metavar="N", help="steps for each method (default: 150; 20 for --model on a CPU)")
    add("--methods", nargs="+", metavar="NAME", help="methods or families from the list below, or 'all'")
    add("--data", type=Path, metavar="FILE", help="text, or JSONL as TRL takes it (default: Python's reference)")
    add("--encoding", metavar="NAME", help="the file's encoding, such as cp1252 or utf-16 (default: UTF-8)")
    add("--model", metavar="NAME", help="a Hugging Face causal language model, by name or folder; needs altopt[hf]")
    rates = "every row's peak rate (default: AdamW's 4e-3, or 1e-4 for --model; local and lora have their own)"
    add("--lr", type=_rate, metavar="RATE", help=rates)
    add("--batch", type=_count, metavar="N", help="sequences in a batch (default: 16; for --model 4, or 8 on a GPU)")
    lengths = "tokens in a sequence (default: 32; for --model 64, or 128 on a GPU; for JSONL up to 1024)"
    add("--length", type=partial(_count, least=2), metavar="N", help=lengths)
    add("--checkpointing", action="store_true", help=_CHECKPOINTING)
    _add_job_options(comparing)
    add("--seed", type=_seed, default=1, metavar="N", help="chooses the batches, alike for all methods (default: 1)")
    add("--device", choices=("cpu", "cuda"), help="default: the GPU where there is one")
    add("--json", type=Path, metavar="FILE", help="also write the settings, the table and each loss curve as JSON")
    add("--plot", type=Path, metavar="FILE", help="plot loss against time and peak: .png, .svg, .pdf (altopt[plot])")
    summary = "estimate the memory of each set-up, without loading the weights"
    planning = commands.add_parser("plan", help=summary, description=summary)
    planning.set_defaults(run=plan, lr=None)
    add = planning.add_argument
    add("--model", required=True, metavar="NAME", help="a Hugging Face causal language model, by name or folder")
    add("--batch", required=True, type=_count, metavar="N", help="sequences in a batch")
    add("--length", required=True, type=partial(_count, least=2), metavar="N", help="tokens in a sequence")
    add("--budget", type=_size, metavar="SIZE", help="such as 24GB: name the set-ups that fit, with their lines")
    stacks = "a plain loop or transformers' Trainer, or TRL's SFTTrainer (default: loop)"
    add("--stack", type=str.lower, choices=("loop", "trl"), default="loop", help=stacks)
    for switch, meaning in {"--checkpointing": _CHECKPOINTING, "--autocast": "compute in bf16"}.items():
        add(switch, action=argparse.BooleanOptionalAction, help=f"{meaning} (default: only in TRL)")
    _add_job_options(planning)
    summary = "try each backend against plain PyTorch, and say why the others cannot run"
    commands.add_parser("check", help=summary, description=summary).set_defaults(run=check)
    commands.add_parser("run", help=SUMMARY)  # This entry only lists it.
    return parser


def _add_job_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--rank", type=_count, metavar="N", help="of GaLore (default: 64, at most width / 4) and LoRA (8; experts 4)")
    add("--accumulate", type=_count, default=1, metavar="N", help="batches in a step (default: 1)")
    add("--dtype", type=str.lower, choices=DTYPES, default="float32", help="of the weights (default: float32)")


def _size(word: str) -> float:
    """The size in bytes."""
    found = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([mgt])(i?)b?\s*", word.lower())
    if not found or not float(found[1]):
        raise argparse.ArgumentTypeError(f"must be a size with its unit, such as 24GB, 22.5GiB or 800MB, not {word!r}")
    return float(found[1]) * (1024 if found[3] else 1000) ** (2 + "mgt".index(found[2]))


def _count(word: str, least: int = 1) -> int:
    if not word.strip().isdecimal() or int(word) < least:
        raise argparse.ArgumentTypeError(f"must be a whole number, at least {least}, not {word!r}")
    return int(word)


def _seed(word: str) -> int:
    if (seed := _count(word, least=0)) >= 1 << 32:  # torch's CPU generator would drop the higher bits.
        raise argparse.ArgumentTypeError(f"must be below 2^32, not {word!r}")
    return seed


def _rate(word: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(word) < math.inf:
            return float(word)
    raise argparse.ArgumentTypeError(f"must be a number above 0, such as 2e-4, not {word!r}")


def _method_list() -> str:
    lines = ["methods, by family (* runs only when named; with --model, so do all but those marked +):"]
    for family, methods in FAMILIES.items():
        for index, method in enumerate(methods):
            name = method.name + "*" * (method.name not in USUAL) + "+" * (method.name in SHORT_LIST)
            lines.append(f"  {'' if index else family:8}{name:22}{method.summary}")
    return "\n".join(lines)
