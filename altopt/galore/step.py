"""The step of projected weights: project, update the moments, project back. Weights go through it in batches."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from altopt.galore.projector import Projector, write_back
from altopt.kernels.backends import Backend
from altopt.kernels.adam.spec import AdamJob
from altopt.kernels.projection.spec import ProjectAdamJob
from altopt.kernels.residual.spec import GROWTH_LIMIT, NO_LIMIT, ResidualJob, negligible_share
from altopt.kernels.update import Origin, WeightRule
from altopt.kernels.precision import widest_float
from altopt.kernels.projection.spec import project, project_adam, project_back
from altopt.kernels.residual.spec import fold_residual, measure_residual
from altopt.optim.adam_batch import is_direct, run_adam
from altopt.optim.collectives import share_own_rows, sum_own_rows, sum_whole
from altopt.optim.nonfinite import SkipWatch
from altopt.optim.shards import Shard, local, own_elements, shard_of
from altopt.optim.slots import Slot

_ALIGNMENT = 64

MakeAdamJob = Callable[[Slot, Tensor, Tensor, None], AdamJob]


@dataclass(slots=True)
class ProjectedWeight:
    """One weight on its way through a step."""

    slot: Slot
    projector: Projector
    move: WeightRule
    shard: Shard | None = field(init=False)
    shapes: list[tuple[int, ...]] = field(init=False)
    scratch: list[Tensor] = field(init=False)
    """The low-rank gradient; with a residual also the direction, the rows' squared norms and the rows' scales."""

    def __post_init__(self) -> None:
        self.shard = shard_of(self.slot.param)
        shape = self.projector.low_rank_shape()
        self.shapes = [shape, shape, shape[:-1], shape[:-1]] if self.slot.group["residual"] else [shape]

    @property
    def has_residual(self) -> bool:
        return len(self.shapes) > 1

    @property
    def is_summed_over_shards(self) -> bool:
        return self.shard is not None and self.projector.geometry.mixes_rows

    def own(self, tensor: Tensor) -> Tensor:
        """The rows of a scratch tensor whose moments this process keeps."""
        return tensor[self.shard.rows(len(tensor))] if self.shard and self.is_summed_over_shards else tensor

    def scratch_size(self) -> int:
        """An upper bound in values, and the same on every process, so that all form the same batches."""
        shape = self.projector.geometry.moment_shape
        if self.shard and not self.is_summed_over_shards:
            shape = (self.shard.chunk(shape[0]), *shape[1:])
        size = _padded(math.prod(shape))
        return 2 * (size + _padded(math.prod(shape[:-1]))) if self.has_residual else size


def step_projected(
    backend: Backend, weights: Sequence[ProjectedWeight], adam_job: MakeAdamJob, skips: SkipWatch
) -> None:
    """Step weights on one device whose bases are up to date."""
    sizes = [weight.scratch_size() for weight in weights]
    params = [weight.slot.param for weight in weights]
    room = min(sum(sizes), max(*sizes, _scratch_budget(params)))
    scratch = torch.empty(room, dtype=torch.float32, device=params[0].device)
    for batch in _batches(weights, sizes, scratch):
        _find_directions(backend, batch, adam_job, skips)
        _add_residuals(backend, [weight for weight in batch if weight.has_residual])
        for shard, summed in _by_shard([weight for weight in batch if weight.is_summed_over_shards]):
            share_own_rows(shard, [part for weight in summed for part in weight.scratch[1::2] or weight.scratch])
        _move_weights(backend, batch)


def _scratch_budget(params: list[Tensor]) -> int:
    """In values: well under the largest weight, but enough that small weights share their launches."""
    if params[0].is_cpu:
        return max(1 << 16, max(param.numel() * param.element_size() for param in params) // 24)
    return max(1 << 21, max(param.numel() for param in params) // 5)  # Each batch costs a GPU several launches.


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


@functools.cache
def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def _batches(weights: Sequence[ProjectedWeight], sizes: list[int], scratch: Tensor) -> Iterator[list[ProjectedWeight]]:
    """Hand out the scratch, again from its start for each batch."""
    batch: list[ProjectedWeight] = []
    used, room = 0, len(scratch)
    for weight, size in zip(weights, sizes, strict=True):
        if used + size > room:
            yield batch
            batch, used = [], 0
        weight.scratch, start = [], used
        for shape in weight.shapes:
            weight.scratch.append(scratch.as_strided(shape, _strides(shape), start))
            start += _padded(math.prod(shape))
        batch.append(weight)
        used += size
    yield batch


def _by_shard(weights: list[ProjectedWeight]) -> list[tuple[Shard, list[ProjectedWeight]]]:
    grouped: dict[Shard, list[ProjectedWeight]] = {}
    for weight in weights:
        if weight.shard:
            grouped.setdefault(weight.shard, []).append(weight)
    return list(grouped.items())


def _find_directions(backend: Backend, batch: list[ProjectedWeight], adam_job: MakeAdamJob, skips: SkipWatch) -> None:
    """Project and run Adam: in one kernel where nothing has to happen between the two."""
    fused, projections, apart = [], [], []
    for weight in batch:
        slot, low_rank = weight.slot, weight.scratch[0]
        if slot.low_rank:
            low_rank.copy_(local(slot.grad))
            apart.append(weight)
            continue
        down = weight.projector.down_job(local(slot.grad), low_rank, weight.scratch[2] if weight.has_residual else None)
        interrupted = weight.has_residual or weight.is_summed_over_shards or slot.group["percentile_clipping"] < 100
        if not interrupted and is_direct(adam := adam_job(slot, low_rank, low_rank, None)):
            fused.append((slot, ProjectAdamJob(down, adam)))
        else:
            projections.append(down)
            apart.append(weight)
    if fused:
        skips.add(project_adam(backend, [job for _, job in fused]), [slot for slot, _ in fused])
    if projections:
        project(backend, projections)
    for shard, summed in _by_shard([weight for weight in apart if weight.is_summed_over_shards]):
        sum_own_rows(shard, [part for weight in summed for part in weight.scratch[::2]])
    work = []
    for weight in apart:
        low_rank, direction = weight.scratch[0], weight.scratch[1 if weight.has_residual else 0]
        work.append((weight.slot, adam_job(weight.slot, weight.own(low_rank), weight.own(direction), None)))
    run_adam(backend, work, skips)


def _add_residuals(backend: Backend, weights: list[ProjectedWeight]) -> None:
    if not weights:
        return
    jobs = {}
    for weight in weights:
        last_norm = weight.projector.state["residual_norm"]
        sums = last_norm.new_empty(*last_norm.shape, 3, dtype=widest_float(last_norm.device))
        low_rank, direction, row_squares, row_scale = map(weight.own, weight.scratch)
        negligible = negligible_share(local(weight.slot.grad).dtype)
        limit = GROWTH_LIMIT if weight.slot.group["residual_limiter"] else NO_LIMIT
        jobs[id(weight)] = ResidualJob(low_rank, direction, row_squares, row_scale, sums, last_norm, negligible, limit)
    measure_residual(backend, list(jobs.values()))
    for shard, split in _by_shard([weight for weight in weights if not weight.projector.geometry.stack]):
        sum_whole(shard.group, [jobs[id(weight)].sums for weight in split])
    fold_residual(backend, list(jobs.values()))


def _move_weights(backend: Backend, batch: list[ProjectedWeight]) -> None:
    jobs = []
    for weight in batch:
        slot, projector = weight.slot, weight.projector
        offset = own_elements(weight.shard, slot.param.shape).start if weight.shard else 0
        origin = Origin(slot.position, projector.state["step"], offset)
        direction = weight.scratch[1 if weight.has_residual else 0]
        job = projector.back_job(projector.geometry.matrices(local(slot.param)), direction, weight.move, origin)
        if weight.has_residual:
            job = job._replace(grad=projector.geometry.matrices(local(slot.grad)), row_scale=weight.scratch[3])
        jobs.append(job)
    project_back(backend, jobs)
    for weight, job in zip(batch, jobs, strict=True):
        write_back(local(weight.slot.param), job.weight)
