"""The Adam update."""

from collections.abc import Sequence

from torch import Tensor

from altopt.kernels.jobs.adam import ADAM_RECORD, AdamJob
from altopt.kernels.native.libraries import Library


def adam_update(library: Library, jobs: Sequence[AdamJob], skipped: Tensor) -> None:
    flags, flag_size = skipped.data_ptr(), skipped.element_size()
    records = [job.record(flags + index * flag_size) for index, job in enumerate(jobs)]
    library.run("adam_update", ADAM_RECORD, records, skipped.device)
