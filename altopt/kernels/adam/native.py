"""The `cpp` and `cuda` backends."""

from collections.abc import Sequence

from torch import Tensor

from altopt.kernels.adam.spec import ADAM_RECORD, AdamJob
from altopt.kernels.native.libraries import Library
from altopt.kernels.operands import address
from altopt.kernels.operation import launch_native
from altopt.kernels.plan import Plan

BACKENDS = ("cpp", "cuda")


def adam_update(library: Library, plan: Plan, jobs: Sequence[AdamJob], skipped: Tensor) -> None:
    rows = [job.row(address(skipped) + 4 * index) for index, job in enumerate(jobs)]
    launch_native(library, plan, "adam_update", ADAM_RECORD, rows)
