"""Planning jobs whose tensors a kernel cannot take as they are: strided, paged out, or cut inside a block."""

import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

from torch import Tensor

from altopt.kernels.adam.spec import AdamJob, adam_update
from altopt.kernels.codec import BLOCK_SIZE
from altopt.kernels.moments.spec import ConvertJob, Moments
from altopt.kernels.plan import Plan
from altopt.kernels.sgd.spec import SgdJob, sgd_update

_SLABS = 16
_SMALLEST_SLAB = 1 << 16

BlockJob = TypeVar("BlockJob", AdamJob, ConvertJob)


def slab_rows(tensor: Tensor) -> int:
    """How many rows to copy at a time, so that the copy is small beside the tensor."""
    row_size = max(1, math.prod(tensor.shape[1:]))
    return max(1, max(tensor.numel() // _SLABS, _SMALLEST_SLAB) // row_size)


def is_dense(plan: Plan, job: AdamJob) -> bool:
    return all(map(plan.is_dense, (job.grad, job.target, job.moments.m)))


def plan_adam(plan: Plan, jobs: Sequence[AdamJob], names: Sequence[str]) -> None:
    """All ordinary jobs share one operation. The others go slab by slab through copies in scratch."""
    parts, owners = [], []
    for job, name in zip(jobs, names, strict=True):
        if is_dense(plan, job):
            parts += (own := cut_at_first_block(job))
            owners += [name] * len(own)
            continue
        for slab in _slabs(job):
            with plan.scope():
                moments = Moments(*(plan.dense(each, written=True) for each in slab.moments if each is not None))
                grad, target = plan.dense(slab.grad), plan.dense(slab.target, written=True)
                own = cut_at_first_block(slab._replace(grad=grad, target=target, moments=moments))
                adam_update.add_to(plan, own, [name] * len(own))
    adam_update.add_to(plan, parts, owners)


def plan_moves(plan: Plan, jobs: Sequence[SgdJob], names: Sequence[str]) -> None:
    dense = []
    for job, name in zip(jobs, names, strict=True):
        if plan.is_dense(job.direction) and plan.is_dense(job.weight):
            dense.append((job, name))
            continue
        with plan.scope():
            copies = SgdJob(plan.dense(job.direction), plan.dense(job.weight, written=True), job.seed, job.move)
            sgd_update.add_to(plan, [copies], [name])
    sgd_update.add_to(plan, [job for job, _ in dense], [name for _, name in dense])


def cut_at_first_block(job: BlockJob) -> list[BlockJob]:
    """A kernel's blocks start at its first element, so a shard's leading part of a block is a job of its own."""
    size, lead = job.moments.m.numel(), job.seed.offset % BLOCK_SIZE
    if not lead or job.moments.m_absmax is None or lead + size <= BLOCK_SIZE:
        return [job]
    return [job.part(slice(0, BLOCK_SIZE - lead), lead), job.part(slice(BLOCK_SIZE - lead, size), lead)]


def _slabs(job: AdamJob) -> Iterator[AdamJob]:
    """Runs of rows that end on a block's edge."""
    if job.target.ndim == 0 or job.target.numel() == 0:
        yield job
        return
    height, row_size = len(job.target), math.prod(job.target.shape[1:])
    aligned = BLOCK_SIZE // math.gcd(row_size, BLOCK_SIZE)
    count = -(-slab_rows(job.target) // aligned) * aligned
    for top in range(-(job.seed.offset // row_size % aligned), height, count):
        rows = slice(max(top, 0), min(top + count, height))
        elements, target = slice(rows.start * row_size, rows.stop * row_size), job.target[rows]
        flat = job.moments.part(elements, job.seed.offset % BLOCK_SIZE)
        moments = flat._replace(m=flat.m.view(target.shape), v=flat.v.view(target.shape))
        yield job._replace(grad=job.grad[rows], target=target, moments=moments, seed=job.seed.skipping(elements.start))
