"""Stepping pairs that FSDP2 has split by rows.

The rows of `A` are its rank, which the preconditioner mixes, so no process can step its share alone. Adapters are
small: each process gathers a bucket of whole pairs, steps them just as one process would, and keeps its own rows.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from altopt.kernels.backends import Backend
from altopt.kernels.lora.spec import Factor, PairJob
from altopt.kernels.lora.spec import step_pairs
from altopt.optim.collectives import Share, gather
from altopt.optim.nonfinite import SkipWatch
from altopt.optim.shards import Shard, shard_of
from altopt.optim.slots import Slot

BUCKET_ELEMENTS = 1 << 22
"""Of factors; with gradients and moments, a bucket is 64 MB in fp32."""

ShardedJob = tuple[PairJob, Slot, Slot]
"""A job over local tensors, and its two parameters."""


def step_gathered(backend: Backend, jobs: Sequence[ShardedJob], skips: SkipWatch) -> None:
    for bucket in _buckets(jobs):
        shares: dict[Shard, list[Share]] = {}
        for job, a, b in bucket:
            for factor, slot in ((job.a, a), (job.b, b)):
                if factor and (shard := shard_of(slot.param)):
                    tensors = (rows for rows in (factor.weight, factor.grad, factor.m, factor.v) if rows is not None)
                    shares.setdefault(shard, []).extend(Share(rows, len(slot.param)) for rows in tensors)
        wholes: dict[Tensor, Tensor] = {}
        for shard, own in shares.items():
            wholes |= dict(zip((share.rows for share in own), gather(shard, own), strict=True))
        whole_jobs = [job._replace(a=_whole(job.a, wholes), b=job.b and _whole(job.b, wholes)) for job, _, _ in bucket]
        skips.add(step_pairs(backend, whole_jobs), [slot for _, a, b in bucket for slot in (a, b)])
        stepped = [factor for job, _, _ in bucket for factor in (job.a, job.b) if factor and factor.grad is not None]
        changed = {tensor for factor in stepped for tensor in (factor.weight, factor.m, factor.v)}
        for shard, own in shares.items():
            if kept := [share for share in own if share.rows in changed and share.rows.numel()]:
                stepped_rows = [wholes[rows][shard.rows(height)] for rows, height in kept]
                torch._foreach_copy_([share.rows for share in kept], stepped_rows)


def _buckets(jobs: Sequence[ShardedJob]) -> Iterator[list[ShardedJob]]:
    bucket: list[ShardedJob] = []
    elements = 0
    for job, a, b in jobs:
        bucket.append((job, a, b))
        elements += a.param.numel() + b.param.numel()
        if elements >= BUCKET_ELEMENTS:
            yield bucket
            bucket, elements = [], 0
    if bucket:
        yield bucket


def _whole(factor: Factor, wholes: dict[Tensor, Tensor]) -> Factor:
    return Factor._make(wholes.get(field, field) if isinstance(field, Tensor) else field for field in factor)
