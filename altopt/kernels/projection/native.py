"""The `cpp` and `cuda` backends. The CPU has its own kernels for the products; CUDA hands them to cuBLAS."""

from collections.abc import Sequence

from torch import Tensor

from altopt.kernels.adam.native import adam_update
from altopt.kernels.native.libraries import Library
from altopt.kernels.operation import launch_native
from altopt.kernels.plan import Plan
from altopt.kernels.projection import cublas
from altopt.kernels.projection.spec import (
    PROJECT_BACK_RECORD,
    PROJECT_RECORD,
    ProjectAdamJob,
    ProjectBackJob,
    ProjectJob,
)


def project(library: Library, plan: Plan, jobs: Sequence[ProjectJob]) -> None:
    if library.has_cuda_kernels:
        cublas.project(library, plan, jobs)
    else:
        launch_native(library, plan, "project", PROJECT_RECORD, [job.row() for job in jobs])


def project_adam(library: Library, plan: Plan, jobs: Sequence[ProjectAdamJob], skipped: Tensor) -> None:
    project(library, plan, [job.project for job in jobs])
    adam_update(library, plan, [job.adam for job in jobs], skipped)


def project_back(library: Library, plan: Plan, jobs: Sequence[ProjectBackJob]) -> None:
    if library.has_cuda_kernels:
        cublas.project_back(library, plan, jobs)
    else:
        launch_native(library, plan, "project_back", PROJECT_BACK_RECORD, [job.row() for job in jobs])
