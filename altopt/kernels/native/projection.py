"""GaLore's two matrix products. The CPU has kernels of its own for them; CUDA hands them to cuBLAS."""

import importlib
from collections.abc import Sequence
from types import ModuleType

from torch import Tensor

from altopt.kernels.jobs.projection import ProjectAdamJob, ProjectBackJob, ProjectJob
from altopt.kernels.native.adam import adam_update
from altopt.kernels.native.libraries import Library

_CUDA_VARIANTS = ("cuda", "emulated")


def project(library: Library, jobs: Sequence[ProjectJob]) -> None:
    if library.variant in _CUDA_VARIANTS:
        _cuda().project(library, jobs)
    else:
        library.run("project", [job.record() for job in jobs], jobs[0].grad.device)


def project_adam(library: Library, jobs: Sequence[ProjectAdamJob], skipped: Tensor) -> None:
    if library.variant in _CUDA_VARIANTS:
        _cuda().project_adam(library, jobs, skipped)
    else:
        project(library, [job.project for job in jobs])
        adam_update(library, [job.adam for job in jobs], skipped)


def project_back(library: Library, jobs: Sequence[ProjectBackJob]) -> None:
    if library.variant in _CUDA_VARIANTS:
        _cuda().project_back(library, jobs)
    else:
        library.run("project_back", [job.record() for job in jobs], jobs[0].weight.device)


def _cuda() -> ModuleType:
    return importlib.import_module("altopt.kernels.native.projection_cuda")
