"""The `cpp` and `cuda` backends. The CPU has its own kernels for the products; CUDA hands them to cuBLAS."""

from collections.abc import Sequence

from torch import Tensor

from altopt.kernels.adam.spec import adam_update
from altopt.kernels.native.libraries import Library
from altopt.kernels.plan import Plan
from altopt.kernels.projection import cublas, spec
from altopt.kernels.projection.spec import ProjectAdamJob, ProjectBackJob, ProjectJob


def project(library: Library, plan: Plan, jobs: Sequence[ProjectJob]) -> None:
    if library.has_cuda_kernels:
        cublas.project(library, plan, jobs)
    else:
        spec.project.launch(library, plan, jobs)


def project_adam(library: Library, plan: Plan, jobs: Sequence[ProjectAdamJob], skipped: Tensor) -> None:
    project(library, plan, [job.project for job in jobs])
    adam_update.launch(library, plan, [job.adam for job in jobs], skipped)


def project_back(library: Library, plan: Plan, jobs: Sequence[ProjectBackJob]) -> None:
    if library.has_cuda_kernels:
        cublas.project_back(library, plan, jobs)
    else:
        spec.project_back.launch(library, plan, jobs)
