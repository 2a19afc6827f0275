"""The oracle."""

from collections.abc import Sequence

import torch
from torch import Tensor

from altopt.kernels.adam.spec import AdamJob, Coefficients
from altopt.kernels.moments.reference import load, store
from altopt.kernels.slabs import flat_slabs, slab_size
from altopt.kernels.update import move_weight


def adam_update(jobs: Sequence[AdamJob], skipped: Tensor) -> None:
    size = slab_size(job.target for job in jobs)
    for index, job in enumerate(jobs):
        for elements in flat_slabs(job.target.numel(), size):
            skipped[index] |= _update(job.part(elements))


def _update(job: AdamJob) -> Tensor:
    """Update one slab, and return whether an entry was skipped."""
    grad = job.grad.float() if job.grad_scale is None else job.grad.float() * job.grad_scale
    skipped = ~grad.square().isfinite().all()
    m, v = load(job.moments)
    direction = adam_direction(grad, m, v, job.coefficients)  # The moments are not yet rounded to 8 bits here.
    store(job.moments, m, v, job.seed)
    if job.move:
        move_weight(job.target, direction, job.move, job.seed)
    else:
        job.target.copy_(direction)
    return skipped


def adam_direction(grad: Tensor, m: Tensor, v: Tensor, adam: Coefficients) -> Tensor:
    """Advance `m` and `v` in place. An entry whose square is not finite keeps its moments and gives zero."""
    square = grad.square()
    finite = square.isfinite()
    m.copy_(torch.where(finite, m + (1 - adam.beta1) * (grad - m), m))
    v.copy_(torch.where(finite, v + (1 - adam.beta2) * (square - v), v))
    denominator = v.sqrt() + adam.eps
    return torch.where(finite & (denominator > 0), adam.correction * m / denominator, 0.0)
