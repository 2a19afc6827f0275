"""The oracle."""

from collections.abc import Sequence

import torch
from torch import Tensor

from altopt.kernels import codec, nibbles
from altopt.kernels.momentum.spec import BLOCK_SIZES, MomentumJob
from altopt.kernels.random import MOMENT_ROUNDING, moment_noise, random_bits
from altopt.kernels.slabs import flat_slabs, slab_size


def momentum_update(jobs: Sequence[MomentumJob], skipped: Tensor) -> None:
    size = slab_size(job.grad for job in jobs)
    for index, job in enumerate(jobs):
        for elements in flat_slabs(len(job.grad), size):
            skipped[index] |= _update(job, elements)


def _update(job: MomentumJob, elements: slice) -> Tensor:
    """Update one slab, and return whether an entry was skipped."""
    block, packing = BLOCK_SIZES[job.bits], 2 if job.bits == 4 else 1
    blocks = slice(elements.start // block, codec.block_count(elements.stop, block))
    grad, stored = job.grad[elements].float(), job.momentum[elements.start // packing : elements.stop // packing]
    if job.absmax is None:
        m = stored
    elif job.bits == 8:
        m = codec.decode(stored, job.absmax[blocks], signed=True)
    else:
        m = nibbles.decode(stored, job.absmax[blocks])

    usable = grad.square().isfinite()
    m = torch.where(usable, m + (1 - job.beta) * (grad - m), m)
    direction = torch.where(usable, m + (1 - job.beta) * (grad - m) if job.nesterov else m, 0.0)
    job.direction[elements] = direction
    rows = codec.in_blocks(direction, block)
    largest = codec.absmax_of(direction, block=block)
    job.norms[blocks] = largest * (rows / largest[:, None]).square().sum(dim=1).sqrt()

    seed = job.seed.skipping(elements.start)
    if job.absmax is None:
        stored[:] = m
    elif job.bits == 8:
        stored[:], job.absmax[blocks] = codec.encode(m, moment_noise(m, seed)[0], signed=True)
    else:
        stored[:], job.absmax[blocks] = nibbles.encode(m, random_bits(m, seed, MOMENT_ROUNDING) & 0xFFFF)
    return ~usable.all()
