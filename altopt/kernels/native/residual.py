"""GaLore's residual."""

from collections.abc import Sequence

from altopt.kernels.jobs.residual import RESIDUAL_RECORD, ResidualJob
from altopt.kernels.native.libraries import Library


def measure_residual(library: Library, jobs: Sequence[ResidualJob]) -> None:
    library.run("measure_residual", RESIDUAL_RECORD, [job.record() for job in jobs], jobs[0].low_rank.device)


def fold_residual(library: Library, jobs: Sequence[ResidualJob]) -> None:
    library.run("fold_residual", RESIDUAL_RECORD, [job.record() for job in jobs], jobs[0].low_rank.device)
