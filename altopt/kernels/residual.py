"""GaLore's residual, between the Adam update and the back-projection. Each function takes jobs on one device."""

from collections.abc import Sequence

from altopt.kernels.backends import Backend
from altopt.kernels.jobs.residual import ResidualJob


def measure_residual(backend: Backend, jobs: Sequence[ResidualJob]) -> None:
    """Fill `row_scale` and `sums`."""
    _run(backend, "measure_residual", jobs)


def fold_residual(backend: Backend, jobs: Sequence[ResidualJob]) -> None:
    """Limit `row_scale`, advance `last_norm`, and take out of `direction` what the scaled gradient adds again."""
    _run(backend, "fold_residual", jobs)


def _run(backend: Backend, name: str, jobs: Sequence[ResidualJob]) -> None:
    device = jobs[0].low_rank.device
    for job in jobs:
        job.check(device)
    backend.operation("residual", name)(jobs)
