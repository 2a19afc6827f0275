"""The oracle."""

from collections.abc import Sequence

import torch
from torch import Tensor

from altopt.kernels.adam.reference import adam_update
from altopt.kernels.projection.spec import ProjectAdamJob, ProjectBackJob, ProjectJob
from altopt.kernels.slabs import matrix_slabs, slab_size, stacked
from altopt.kernels.update import move_weight


def project(jobs: Sequence[ProjectJob]) -> None:
    size = slab_size(job.grad for job in jobs)
    for job in jobs:
        grads = stacked(job.grad.mT if job.left else job.grad)
        for matrices, rows in matrix_slabs(grads.shape, size):
            grad = grads[matrices, rows].float()
            stacked(job.low_rank)[matrices, rows] = grad @ stacked(job.basis)[matrices]
            if job.row_squares is not None:
                job.row_squares.view(grads.shape[:2])[matrices, rows] = grad.square().sum(dim=-1)


def project_adam(jobs: Sequence[ProjectAdamJob], skipped: Tensor) -> None:
    project([job.project for job in jobs])
    adam_update([job.adam for job in jobs], skipped)


def project_back(jobs: Sequence[ProjectBackJob]) -> None:
    size = slab_size(job.weight for job in jobs)
    for job in jobs:
        weight = stacked(job.weight)
        _, height, width = weight.shape
        down, across = map(stacked, (job.basis, job.direction) if job.left else (job.direction, job.basis))
        for matrices, rows in matrix_slabs(weight.shape, size):
            update = down[matrices, rows] @ across[matrices].mT
            if job.grad is not None and job.row_scale is not None:
                scale = job.row_scale.unsqueeze(-2 if job.left else -1).expand(weight.shape)[matrices, rows]
                update += torch.where(scale != 0, scale * stacked(job.grad)[matrices, rows], 0.0)
            seed = job.seed.skipping((matrices.start * height + rows.start) * width)
            move_weight(weight[matrices, rows], update, job.move, seed)
