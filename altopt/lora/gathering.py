"""Stepping pairs that FSDP2 has split by rows.

The rows of `A` are its rank, which the preconditioner mixes, so no process can step its share alone. Adapters are
small: each process gathers a bucket of whole pairs, steps them just as one process would, and keeps its own rows.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from altopt.kernels.backends import Backend
from altopt.kernels.jobs.lora import Factor, PairJob
from altopt.kernels.lora import step_pairs
from altopt.optim.nonfinite import SkipWatch
from altopt.optim.shards import Shard, shard_of
from altopt.optim.slots import Slot

BUCKET_ELEMENTS = 1 << 22
"""Of factors; with gradients and moments, a bucket is 64 MB in fp32."""

ShardedJob = tuple[PairJob, Slot, Slot]
"""A job over local tensors, and its two parameters."""


class _Share(NamedTuple):
    """This process's rows of a tensor."""

    rows: Tensor
    whole_shape: torch.Size
    shard: Shard


def step_gathered(backend: Backend, jobs: Sequence[ShardedJob], skips: SkipWatch) -> None:
    for bucket in _buckets(jobs):
        shares = [share for job, a, b in bucket for share in (*_shares(job.a, a), *_shares(job.b, b))]
        wholes: dict[Tensor, Tensor] = {}
        for shard in dict.fromkeys(share.shard for share in shares):
            wholes |= _gather([share for share in shares if share.shard == shard], shard)
        whole_jobs = [job._replace(a=_whole(job.a, wholes), b=job.b and _whole(job.b, wholes)) for job, _, _ in bucket]
        skips.add(step_pairs(backend, whole_jobs), [slot for _, a, b in bucket for slot in (a, b)])
        stepped = [factor for job, _, _ in bucket for factor in (job.a, job.b) if factor and factor.grad is not None]
        changed = {tensor for factor in stepped for tensor in (factor.weight, factor.m, factor.v)}
        if kept := [share for share in shares if share.rows in changed and share.rows.numel()]:
            own_rows = [wholes[rows][shard.rows(shape[0])] for rows, shape, shard in kept]
            torch._foreach_copy_([share.rows for share in kept], own_rows)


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


def _shares(factor: Factor | None, slot: Slot) -> list[_Share]:
    shard = shard_of(slot.param)
    if factor is None or shard is None:
        return []
    tensors = (factor.weight, factor.grad, factor.m, factor.v)
    return [_Share(rows, slot.param.shape, shard) for rows in tensors if rows is not None]


def _gather(shares: Sequence[_Share], shard: Shard) -> dict[Tensor, Tensor]:
    """The whole tensor of each share, by one collective. It sends bytes, so the dtypes may differ."""
    sizes = [shard.chunk(shape[0]) * shape[1:].numel() * rows.itemsize for rows, shape, _ in shares]
    padding = torch.zeros(max(sizes), dtype=torch.uint8, device=shares[0].rows.device)
    pieces = []
    for (rows, _, _), size in zip(shares, sizes, strict=True):
        pieces += [rows.view(-1).view(torch.uint8)] if rows.numel() else []
        pieces += [padding[: size - rows.nbytes]] if size > rows.nbytes else []
    sent = torch.cat(pieces)
    received = sent.new_empty(shard.world, len(sent))
    dist.all_gather(list(received), sent, group=shard.group)
    joined = [sent.new_empty(shard.world, size) for size in sizes]
    torch.split_with_sizes_copy(received, sizes, dim=1, out=joined)
    return {
        rows: whole.view(-1).view(rows.dtype)[: shape.numel()].view(shape)
        for (rows, shape, _), whole in zip(shares, joined, strict=True)
    }


def _whole(factor: Factor, wholes: dict[Tensor, Tensor]) -> Factor:
    return Factor._make(wholes.get(field, field) if isinstance(field, Tensor) else field for field in factor)
