"""The oracle."""

from collections.abc import Sequence

import torch
from torch import Tensor

from altopt.kernels.sgd.spec import SgdJob
from altopt.kernels.slabs import flat_slabs, slab_size
from altopt.kernels.update import move_weight


def sgd_update(jobs: Sequence[SgdJob], skipped: Tensor) -> None:
    size = slab_size(job.weight for job in jobs)
    for index, job in enumerate(jobs):
        for elements in flat_slabs(job.weight.numel(), size):
            grad = job.direction.view(-1)[elements].float()
            skipped[index] |= ~grad.square().isfinite().all()
            move_weight(job.weight.view(-1)[elements], sgd_direction(grad), job.move, job.seed.skipping(elements.start))


def sgd_direction(grad: Tensor) -> Tensor:
    return torch.where(grad.square().isfinite(), grad, 0.0)
