"""The preconditioned step of LoRA adapters."""

from collections.abc import Sequence

from torch import Tensor

from altopt.kernels.jobs.lora import PAIR_RECORD, PairJob, gpu_records
from altopt.kernels.native.libraries import Library


def step_pairs(library: Library, jobs: Sequence[PairJob], skipped: Tensor) -> None:
    if library.has_cuda_kernels:
        records, _scratch = gpu_records(jobs, skipped)
    else:
        flags = skipped.data_ptr()
        records = [job.record(flags + 8 * index) for index, job in enumerate(jobs)]
    library.run("step_pairs", PAIR_RECORD, records, skipped.device)
