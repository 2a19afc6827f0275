"""The Adam update."""

from collections.abc import Sequence

import torch
from torch import Tensor

from altopt.kernels.jobs.adam import BLOCK_SIZE, AdamJob, Moments, block_count
from altopt.kernels.jobs.rules import AdamRule, Origin
from altopt.kernels.reference.codec import decode, encode
from altopt.kernels.reference.random import moment_noise
from altopt.kernels.reference.rounding import move_weight
from altopt.kernels.slabs import slab_size


def adam_update(jobs: Sequence[AdamJob], skipped: Tensor) -> None:
    blocks = slab_size(job.target for job in jobs) // BLOCK_SIZE
    for index, job in enumerate(jobs):
        for first in range(0, block_count(job.target.numel()), blocks):
            skipped[index] |= _update(_slab(job, slice(first, first + blocks)))


def _update(job: AdamJob) -> Tensor:
    """Returns whether an entry was skipped."""
    grad = job.grad.float() if job.grad_scale is None else job.grad.float() * job.grad_scale
    skipped = ~grad.square().isfinite().all()
    m, v = _load(job.moments)
    direction = adam_direction(grad, m, v, job.rule)  # From unrounded moments: 8 bits only limit the memory.
    _store(job.moments, m, v, job.origin)
    if job.move:
        move_weight(job.target, direction, job.move, job.origin)
    else:
        job.target.copy_(direction)
    return skipped


def _slab(job: AdamJob, blocks: slice) -> AdamJob:
    elements = slice(blocks.start * BLOCK_SIZE, blocks.stop * BLOCK_SIZE)
    grad, target, m, v = (tensor.view(-1)[elements] for tensor in (job.grad, job.target, *job.moments[:2]))
    moments = Moments(m, v, *(None if absmax is None else absmax[blocks] for absmax in job.moments[2:]))
    origin = job.origin._replace(offset=job.origin.offset + elements.start)
    return job._replace(grad=grad, target=target, moments=moments, origin=origin)


def adam_direction(grad: Tensor, m: Tensor, v: Tensor, rule: AdamRule) -> Tensor:
    """Advance `m` and `v` in place. An entry whose square is not finite keeps its moments and gives zero."""
    square = grad.square()
    finite = square.isfinite()
    m.copy_(torch.where(finite, m + (1 - rule.beta1) * (grad - m), m))
    v.copy_(torch.where(finite, v + (1 - rule.beta2) * (square - v), v))
    denominator = v.sqrt() + rule.eps
    return torch.where(finite & (denominator > 0), rule.correction * m / denominator, 0.0)


def _load(moments: Moments) -> tuple[Tensor, Tensor]:
    if moments.m_absmax is None or moments.v_absmax is None:
        return moments.m, moments.v
    return decode(moments.m, moments.m_absmax, signed=True), decode(moments.v, moments.v_absmax, signed=False)


def _store(moments: Moments, m: Tensor, v: Tensor, origin: Origin) -> None:
    if moments.m_absmax is None or moments.v_absmax is None:
        return
    m_noise, v_noise = moment_noise(m, origin)
    moments.m[...], moments.m_absmax[...] = encode(m, _fraction(m_noise), signed=True)
    moments.v[...], moments.v_absmax[...] = encode(v, _fraction(v_noise), signed=False)


def _fraction(sixteen_bits: Tensor) -> Tensor:
    return (sixteen_bits.float() + 0.5) / 65536
