"""The oracle."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from altopt.kernels.codec import decode, encode
from altopt.kernels.moments.resting import carried, scales_for
from altopt.kernels.moments.spec import ConvertJob, Moments
from altopt.kernels.random import Seed, moment_noise
from altopt.kernels.slabs import flat_slabs, slab_size


def decode_moments(jobs: Sequence[ConvertJob]) -> None:
    for job in _slabs(jobs):
        job.m[...], job.v[...] = load(job.moments)


def encode_moments(jobs: Sequence[ConvertJob]) -> None:
    for job in _slabs(jobs):
        old_m, old_v = load(job.moments)
        rests = (job.m == old_m) & (job.v == old_v) & (job.v > 0)
        each_moment = (job.m, job.v), job.moments[:2], job.moments[2:], moment_noise(job.m, job.seed), (True, False)
        for values, codes, old, noise, signed in zip(*each_moment, strict=True):
            assert old is not None
            moved, scales = encode(values, noise, scales_for(values, rests, old), signed=signed)
            codes[...], old[...] = torch.where(rests, carried(codes, old, scales, signed=signed), moved), scales


def load(moments: Moments) -> tuple[Tensor, Tensor]:
    """Both moments in fp32. Those that are stored in fp32 are not copied."""
    if moments.m_absmax is None or moments.v_absmax is None:
        return moments.m, moments.v
    return decode(moments.m, moments.m_absmax, signed=True), decode(moments.v, moments.v_absmax, signed=False)


def store(moments: Moments, m: Tensor, v: Tensor, seed: Seed) -> None:
    """Keep what `load` returned, after it was changed in place."""
    if moments.m_absmax is not None and moments.v_absmax is not None:
        m_noise, v_noise = moment_noise(m, seed)
        moments.m[...], moments.m_absmax[...] = encode(m, m_noise, signed=True)
        moments.v[...], moments.v_absmax[...] = encode(v, v_noise, signed=False)


def _slabs(jobs: Sequence[ConvertJob]) -> Iterator[ConvertJob]:
    size = slab_size(job.m for job in jobs)
    return (job.part(elements) for job in jobs for elements in flat_slabs(job.m.numel(), size))
