"""The preconditioned step of LoRA adapters."""

from collections.abc import Sequence

from torch import Tensor

from altopt.kernels.jobs.lora import PairJob
from altopt.kernels.jobs.lora_table import PairTable
from altopt.kernels.native.libraries import Library


def step_pairs(library: Library, jobs: Sequence[PairJob], skipped: Tensor) -> None:
    step_table(library, PairTable(jobs), skipped)


def step_table(library: Library, table: PairTable, skipped: Tensor) -> None:
    scratch = table.new_scratch() if library.variant in ("cuda", "emulated") else None
    library.run("step_pairs", table.records(skipped, scratch), table.device)
