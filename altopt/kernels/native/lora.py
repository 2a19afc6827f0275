"""The preconditioned step of LoRA adapters."""

from collections.abc import Sequence

from torch import Tensor

from altopt.kernels.jobs.lora import PairJob, records_with_scratch
from altopt.kernels.native.libraries import Library


def step_pairs(library: Library, jobs: Sequence[PairJob], skipped: Tensor) -> None:
    if library.variant in ("cuda", "emulated"):
        records, _scratch = records_with_scratch(jobs, skipped)
    else:
        flags = skipped.data_ptr()
        records = [job.record(flags + 8 * index) for index, job in enumerate(jobs)]
    library.run("step_pairs", records, skipped.device)
