"""GaLore's two matrix products. Each function takes one or more jobs on one device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from altopt.kernels.backends import Backend
from altopt.kernels.jobs.projection import ProjectAdamJob, ProjectBackJob, ProjectJob


def project(backend: Backend, jobs: Sequence[ProjectJob]) -> None:
    device = jobs[0].grad.device
    for job in jobs:
        job.check(device)
    backend.operation("projection", "project")(jobs)


def project_adam(backend: Backend, jobs: Sequence[ProjectAdamJob]) -> Tensor:
    """`project`, then `adam_update`, whose flags it returns."""
    device = jobs[0].project.grad.device
    for job in jobs:
        job.check(device)
    skipped = torch.zeros(len(jobs), dtype=torch.int32, device=device)
    backend.operation("projection", "project_adam")(jobs, skipped)
    return skipped


def project_back(backend: Backend, jobs: Sequence[ProjectBackJob]) -> None:
    device = jobs[0].weight.device
    for job in jobs:
        job.check(device)
    backend.operation("projection", "project_back")(jobs)
    torch.autograd.graph.increment_version([job.weight for job in jobs])
