"""The `cpp` and `cuda` backends."""

from collections.abc import Sequence

from torch import Tensor

from altopt.kernels.native.libraries import Library
from altopt.kernels.operands import address
from altopt.kernels.operation import launch_native
from altopt.kernels.plan import Plan
from altopt.kernels.sgd.spec import SGD_RECORD, SgdJob

BACKENDS = ("cpp", "cuda")


def sgd_update(library: Library, plan: Plan, jobs: Sequence[SgdJob], skipped: Tensor) -> None:
    rows = [job.row(address(skipped) + 4 * index) for index, job in enumerate(jobs)]
    launch_native(library, plan, "sgd_update", SGD_RECORD, rows)
