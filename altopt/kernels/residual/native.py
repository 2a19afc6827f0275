"""The `cpp` and `cuda` backends."""

from collections.abc import Sequence

from altopt.kernels.native.libraries import Library
from altopt.kernels.operation import launch_native
from altopt.kernels.plan import Plan
from altopt.kernels.residual.spec import RESIDUAL_RECORD, ResidualJob

BACKENDS = ("cpp", "cuda")


def measure_residual(library: Library, plan: Plan, jobs: Sequence[ResidualJob]) -> None:
    launch_native(library, plan, "measure_residual", RESIDUAL_RECORD, [job.row() for job in jobs])


def fold_residual(library: Library, plan: Plan, jobs: Sequence[ResidualJob]) -> None:
    launch_native(library, plan, "fold_residual", RESIDUAL_RECORD, [job.row() for job in jobs])
