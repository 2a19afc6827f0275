"""GaLore's two matrix products."""

from collections.abc import Sequence

import torch
from torch import Tensor

from altopt.kernels.jobs.projection import ProjectAdamJob, ProjectBackJob, ProjectJob
from altopt.kernels.precision import full_precision
from altopt.kernels.reference.adam import adam_update
from altopt.kernels.reference.rounding import move_weight


def project(jobs: Sequence[ProjectJob]) -> None:
    for job in jobs:
        grad = _oriented(job.grad, job.left).float()
        with full_precision(grad.device):
            job.low_rank.copy_(grad @ job.basis)
        if job.row_squares is not None:
            job.row_squares.copy_(grad.square().sum(dim=-1))


def project_adam(jobs: Sequence[ProjectAdamJob], skipped: Tensor) -> None:
    project([job.project for job in jobs])
    adam_update([job.adam for job in jobs], skipped)


def project_back(jobs: Sequence[ProjectBackJob]) -> None:
    for job in jobs:
        with full_precision(job.basis.device):
            update = job.direction @ job.basis.mT
        if job.grad is not None and job.row_scale is not None:
            scale = job.row_scale.unsqueeze(-1)
            update += torch.where(scale != 0, scale * _oriented(job.grad, job.left), 0.0)
        move_weight(job.weight, _oriented(update, job.left), job.move, job.origin)


def _oriented(matrix: Tensor, left: bool) -> Tensor:
    return matrix.mT if left else matrix
