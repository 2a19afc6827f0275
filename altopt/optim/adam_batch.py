"""Running Adam jobs whose tensors a kernel cannot take as they are: strided, paged out, or cut inside a block."""

import math
from collections.abc import Iterator

from torch import Tensor

from altopt.kernels.adam import adam_update
from altopt.kernels.backends import Backend
from altopt.kernels.jobs.adam import BLOCK_SIZE, AdamJob, Moments
from altopt.optim.moments import blocks_of
from altopt.optim.nonfinite import SkipWatch
from altopt.optim.slots import Slot

_SLABS = 16
_SMALLEST_SLAB = 1 << 16


def slab_rows(tensor: Tensor) -> int:
    """How many rows to copy at a time, so that the copy is small beside the tensor."""
    row_size = max(1, math.prod(tensor.shape[1:]))
    return max(1, max(tensor.numel() // _SLABS, _SMALLEST_SLAB) // row_size)


def is_direct(job: AdamJob) -> bool:
    """Whether a kernel can run the job as it stands."""
    return job.origin.offset % BLOCK_SIZE == 0 and not _needs_copies(job)


def run_adam(backend: Backend, work: list[tuple[Slot, AdamJob]], skips: SkipWatch) -> None:
    """One kernel call for all ordinary jobs; the others go slab by slab through temporary copies."""
    together, staged = [], []
    for slot, job in work:
        if _needs_copies(job):
            staged.append((slot, job))
        else:
            together += [(slot, part) for part in _cut_at_first_block(job)]
    if together:
        skips.add(adam_update(backend, [job for _, job in together]), [slot for slot, _ in together])
    for slot, job in staged:
        for slab in _slabs(job):
            _run_on_copies(backend, slot, slab, skips)


def _needs_copies(job: AdamJob) -> bool:
    contiguous = job.grad.is_contiguous() and job.target.is_contiguous()
    return not contiguous or (job.moments.m.is_cpu and not job.target.is_cpu)


def _run_on_copies(backend: Backend, slot: Slot, job: AdamJob, skips: SkipWatch) -> None:
    target, device = job.target.contiguous(), job.target.device
    moments = Moments._make(None if part is None else part.to(device, non_blocking=True) for part in job.moments)
    parts = _cut_at_first_block(job._replace(grad=job.grad.contiguous(), target=target, moments=moments))
    skips.add(adam_update(backend, parts), [slot] * len(parts))
    for home, copy in zip((job.target, *job.moments), (target, *moments), strict=True):
        if home is not None and copy is not None and copy is not home:
            home.copy_(copy, non_blocking=True)


def _slabs(job: AdamJob) -> Iterator[AdamJob]:
    """Runs of rows that end on a block's edge."""
    if job.target.ndim == 0 or job.target.numel() == 0:
        yield job
        return
    rows, row_size = len(job.target), math.prod(job.target.shape[1:])
    aligned = BLOCK_SIZE // math.gcd(row_size, BLOCK_SIZE)
    height = -(-slab_rows(job.target) // aligned) * aligned
    for top in range(-(job.origin.offset // row_size % aligned), rows, height):
        yield _part(job, slice(max(top, 0), min(top + height, rows)), row_size)


def _cut_at_first_block(job: AdamJob) -> list[AdamJob]:
    """A kernel's blocks start at its first element, so a shard's leading part of a block is a job of its own."""
    lead = -job.origin.offset % BLOCK_SIZE
    if not lead or job.moments.m_absmax is None or job.target.numel() <= lead:
        return [job]
    moments = job.moments._replace(m=job.moments.m.view(-1), v=job.moments.v.view(-1))
    flat = job._replace(grad=job.grad.view(-1), target=job.target.view(-1), moments=moments)
    return [_part(flat, slice(0, lead), 1), _part(flat, slice(lead, job.target.numel()), 1)]


def _part(job: AdamJob, rows: slice, row_size: int) -> AdamJob:
    m, v, m_absmax, v_absmax = job.moments
    if m_absmax is not None and v_absmax is not None:
        phase = job.origin.offset % BLOCK_SIZE
        blocks = blocks_of(range(phase + rows.start * row_size, phase + rows.stop * row_size))
        m_absmax, v_absmax = m_absmax[blocks], v_absmax[blocks]
    return job._replace(
        grad=job.grad[rows],
        target=job.target[rows],
        moments=Moments(m[rows], v[rows], m_absmax, v_absmax),
        origin=job.origin._replace(offset=job.origin.offset + rows.start * row_size),
    )
