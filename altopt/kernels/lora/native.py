"""The `cpp` and `cuda` backends."""

from collections.abc import Sequence

from torch import Tensor

from altopt.kernels.lora.spec import PAIR_RECORD, PairJob, pair_rows
from altopt.kernels.native.libraries import Library
from altopt.kernels.operation import launch_native
from altopt.kernels.plan import Plan


def step_pairs(library: Library, plan: Plan, jobs: Sequence[PairJob], skipped: Tensor) -> None:
    rows = pair_rows(plan, jobs, skipped, on_gpu=library.has_cuda_kernels)
    launch_native(library, plan, "step_pairs", PAIR_RECORD, rows)
