"""GaLore's two matrix products. The CPU has kernels of its own for them; CUDA hands them to cuBLAS."""

from collections.abc import Sequence

from torch import Tensor

from altopt.kernels.jobs.projection import (
    PROJECT_BACK_RECORD,
    PROJECT_RECORD,
    ProjectAdamJob,
    ProjectBackJob,
    ProjectJob,
)
from altopt.kernels.native import projection_cuda
from altopt.kernels.native.adam import adam_update
from altopt.kernels.native.libraries import Library


def project(library: Library, jobs: Sequence[ProjectJob]) -> None:
    if library.has_cuda_kernels:
        projection_cuda.project(library, jobs)
    else:
        library.run("project", PROJECT_RECORD, [job.record() for job in jobs], jobs[0].grad.device)


def project_adam(library: Library, jobs: Sequence[ProjectAdamJob], skipped: Tensor) -> None:
    project(library, [job.project for job in jobs])
    adam_update(library, [job.adam for job in jobs], skipped)


def project_back(library: Library, jobs: Sequence[ProjectBackJob]) -> None:
    if library.has_cuda_kernels:
        projection_cuda.project_back(library, jobs)
    else:
        library.run("project_back", PROJECT_BACK_RECORD, [job.record() for job in jobs], jobs[0].weight.device)
