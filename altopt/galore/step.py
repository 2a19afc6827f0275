"""The plan for projected weights: project, update the moments, project back. Weights go through it in batches."""

import math
from collections.abc import Sequence

from torch import Tensor

from altopt.galore.geometry import projected_geometry
from altopt.galore.projector import projector_of
from altopt.kernels.adam.spec import AdamJob
from altopt.kernels.plan import Plan, batches
from altopt.kernels.precision import widest_float
from altopt.kernels.projection.spec import ProjectAdamJob, project, project_adam, project_back
from altopt.kernels.residual import spec as residual
from altopt.optim.adamw import adam_job
from altopt.optim.collectives import share_own_rows, sum_own_rows, sum_whole
from altopt.optim.rule import Operands
from altopt.optim.shards import Shard, own_elements, shard_of
from altopt.optim.staging import cut_at_first_block, is_dense, plan_adam


class _Weight:
    """One weight on its way through a step, with its scratch."""

    def __init__(self, plan: Plan, of: Operands) -> None:
        self.of, self.shard = of, shard_of(of.slot.param)
        self.projector = projector = projector_of(projected_geometry(of.slot), of.state)
        self.has_residual = "residual_norm" in of.state
        self.summed_over = self.shard if projector.geometry.mixes_rows else None
        self.grad = of.grad if of.slot.low_rank else projector.matrices(plan, of.grad)
        shape = projector.low_rank_shape
        reads_in_place = of.slot.low_rank and not self.summed_over and of.grad.is_contiguous()
        self.low_rank = of.grad if reads_in_place else plan.scratch(shape)
        self.direction = plan.scratch(shape) if self.has_residual or reads_in_place else self.low_rank
        self.row_squares = [plan.scratch(shape[:-1])] if self.has_residual else []
        self.row_scale = [plan.scratch(shape[:-1])] if self.has_residual else []

    def own(self, tensor: Tensor) -> Tensor:
        """The rows of a scratch tensor whose moments this process keeps."""
        return tensor[self.summed_over.rows(len(tensor))] if self.summed_over else tensor

    def adam_job(self, plan: Plan) -> AdamJob:
        offset = own_elements(self.shard, self.projector.geometry.moment_shape).start
        return adam_job(plan, self.of, self.own(self.low_rank), self.own(self.direction), None, offset)


def plan_projected(plan: Plan, parameters: Sequence[Operands]) -> None:
    sizes = list(map(_scratch_size, parameters))
    room = max(*sizes, _scratch_budget([each.slot.param for each in parameters]))
    for batch in batches(parameters, sizes, room):
        with plan.scope():
            weights = [_Weight(plan, each) for each in batch]
            _find_directions(plan, weights)
            _add_residuals(plan, [weight for weight in weights if weight.has_residual])
            for shard, summed in _by_shard([weight for weight in weights if weight.summed_over]):
                share_own_rows(plan, shard, [part for each in summed for part in (each.direction, *each.row_scale)])
            _move_weights(plan, weights)


def _scratch_size(of: Operands) -> int:
    """In values. It is the same on every process, so that all form the same batches."""
    geometry, shard = projected_geometry(of.slot), shard_of(of.slot.param)
    rows, *others = geometry.moment_shape
    size = (shard.chunk(rows) if shard and not geometry.mixes_rows else rows) * math.prod(others)
    size += (size + 2 * size // geometry.rank) * ("residual_norm" in of.state)
    size += 2 * math.prod(geometry.stack) * geometry.height * geometry.rank * (len(geometry.sides) == 2)
    copied = of.weight.ndim > len(geometry.stack) + 2 and not of.slot.param.is_contiguous()
    return size + 2 * of.slot.param.numel() * copied


def _scratch_budget(params: list[Tensor]) -> int:
    """In values: well under the largest weight, but enough that small weights share their launches."""
    if params[0].is_cpu:
        return max(1 << 16, max(param.numel() * param.element_size() for param in params) // 24)
    sizes = [param.numel() for param in params]
    return max(1 << 21, max(sizes) // 5, sum(sizes) // 256)  # Each batch costs a GPU several launches.


def _by_shard(weights: list[_Weight]) -> list[tuple[Shard, list[_Weight]]]:
    shards = dict.fromkeys(weight.shard for weight in weights if weight.shard)
    return [(shard, [weight for weight in weights if weight.shard == shard]) for shard in shards]


def _find_directions(plan: Plan, weights: list[_Weight]) -> None:
    """Project and run Adam: in one kernel where nothing has to happen between the two."""
    fused, names, projections, apart = [], [], [], []
    for weight in weights:
        if weight.of.slot.low_rank:
            if weight.low_rank is not weight.grad:
                plan.call(Tensor.copy_, weight.low_rank, weight.grad)
            apart.append(weight)
            continue
        down = weight.projector.down_job(plan, weight.grad, weight.low_rank, *weight.row_squares)
        interrupted = weight.has_residual or weight.summed_over or "grad_norms" in weight.of.state
        if not interrupted and is_dense(plan, adam := weight.adam_job(plan)) and len(cut_at_first_block(adam)) == 1:
            fused.append(ProjectAdamJob(down, adam))
            names.append(weight.of.name)
        else:
            projections.append(down)
            apart.append(weight)
    project_adam.add_to(plan, fused, names)
    project.add_to(plan, projections)
    for shard, summed in _by_shard([weight for weight in apart if weight.summed_over]):
        sum_own_rows(plan, shard, [part for weight in summed for part in (weight.low_rank, *weight.row_squares)])
    plan_adam(plan, [weight.adam_job(plan) for weight in apart], [weight.of.name for weight in apart])


def _add_residuals(plan: Plan, weights: list[_Weight]) -> None:
    jobs = {}
    for weight in weights:
        last_norm = weight.of.state["residual_norm"]
        sums = plan.scratch((*last_norm.shape, 3), widest_float(plan.device))
        low, direction, squares, scale = map(
            weight.own, (weight.low_rank, weight.direction, *weight.row_squares, *weight.row_scale)
        )
        limit = residual.GROWTH_LIMIT if weight.of.slot.group["residual_limiter"] else residual.NO_LIMIT
        negligible = residual.negligible_share(weight.grad.dtype)
        jobs[weight] = residual.ResidualJob(low, direction, squares, scale, sums, last_norm, negligible, limit)
    residual.measure_residual.add_to(plan, list(jobs.values()))
    for shard, split in _by_shard([weight for weight in weights if not weight.projector.geometry.stack]):
        plan.call(sum_whole, shard.group, [jobs[weight].sums for weight in split], temporary_bytes=48 * len(split))
    residual.fold_residual.add_to(plan, list(jobs.values()))


def _move_weights(plan: Plan, weights: list[_Weight]) -> None:
    jobs = []
    for weight in weights:
        of, projector = weight.of, weight.projector
        job = projector.back_job(
            plan, projector.matrices(plan, of.weight, written=True), weight.direction, of.move, of.seed
        )
        jobs.append(job._replace(grad=weight.grad, row_scale=weight.row_scale[0]) if weight.has_residual else job)
    project_back.add_to(plan, jobs)
