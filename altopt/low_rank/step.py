"""The plan for projected weights: project, let a rule find the directions, project back. Weights go in batches."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from torch import Tensor

from altopt.kernels.plan import Plan, batches
from altopt.kernels.precision import widest_float
from altopt.kernels.projection.spec import ProjectBackJob, ProjectJob, project, project_back
from altopt.kernels.random import Seed
from altopt.kernels.residual import spec as residual
from altopt.kernels.sgd.spec import SgdJob, sgd_update
from altopt.kernels.update import Move
from altopt.low_rank.geometry import BASIS_KEYS, projected_geometry
from altopt.low_rank.refresh import Turn
from altopt.low_rank.tiling import tiling_of
from altopt.narrow.tensor import NarrowWeight
from altopt.optim.collectives import share_own_rows, sum_own_rows, sum_whole
from altopt.optim.rule import Operands
from altopt.optim.shards import Cut, own_elements
from altopt.optim.slots import Group, Slot
from altopt.optim.state import Layout

ADD = Move(lr=-1.0, keep=1.0, stochastic=False), Seed(0, 0)
"""With this move and seed, a kernel adds its direction to an fp32 tensor."""


class Thin(NamedTuple):
    """This process's rows of one projected gradient, and of the direction that a rule is to find for it."""

    of: Operands
    grad: Tensor
    direction: Tensor
    """It may be the same memory as `grad`. Its entries should be of about the size 1, as AdamW's are."""
    offset: int
    """The row-major index of the first value in the whole projection."""


class Directions:
    """What a projection wraps: a rule that turns thin gradients into thin directions, and never sees a weight."""

    def layout(self, slot: Slot, shape: tuple[int, ...]) -> Layout:
        """The state for a projected gradient of this shape. It must count its steps under "step"."""
        raise NotImplementedError

    def numbers(self, group: Group, step: int) -> dict[str, float]:
        """As `Rule.numbers`. The projection adds the rate and the decay."""
        return {}

    def automatic_scale(self, slot: Slot) -> float:
        """What `scale="auto"` means. It makes up for the shrinkage, and for half as much again.

        A part of the gradient learns less than all of it does.
        """
        return 1 + 1.5 * (projected_geometry(slot).shrinkage - 1)

    def plan(self, plan: Plan, parts: Sequence[Thin]) -> None:
        raise NotImplementedError

    def plan_fused(self, plan: Plan, parts: Sequence[tuple[ProjectJob, Thin]]) -> list[bool]:
        """Take a projection and its direction in one kernel, where the rule has one. Returns which it took."""
        return [False] * len(parts)

    def follows_basis(self, slot: Slot) -> bool:
        """Whether the weight's moments are carried into each new basis. If not, they stay as they are."""
        return False

    def turn(self, backend: str, turns: Sequence[Turn], undo: ExitStack) -> None:
        """Carry the moments into their new bases, before the step. `undo` runs if the step fails."""
        raise NotImplementedError


class _Weight:
    """One weight on its way through a step, with its scratch."""

    def __init__(self, plan: Plan, of: Operands) -> None:
        self.of, self.tiling = of, tiling_of(of.slot)
        self.geometry, self.share, self.has_residual = (
            self.tiling.geometry,
            self.tiling.thin,
            "residual_norm" in of.state,
        )
        self.bases = {left: self._room_for_basis(plan, left) for left in self.geometry.sides}
        self.grad = of.grad if of.slot.condensed else self.matrices(plan, of.grad)
        shape = self.share.tile_height, *self.geometry.projected_shape[1:]
        self.low_rank = plan.scratch(shape)
        self.direction = plan.scratch(shape) if self.has_residual else self.low_rank
        self.row_squares = [plan.scratch(shape[:-1])] if self.has_residual else []
        self.row_scale = [plan.scratch(shape[:-1])] if self.has_residual else []

    def _room_for_basis(self, plan: Plan, left: bool) -> Tensor:
        """The basis of this process's tile. The rows that other processes keep are still to come."""
        own, share = self.of.state[BASIS_KEYS[left]], self.tiling.basis(left)
        if not share.inner.shards:
            return own
        basis = plan.scratch((share.tile_height, *own.shape[1:]))
        plan.call(Tensor.copy_, basis[share.inner.rows(len(basis))], own)
        return basis

    def matrices(self, plan: Plan, operand: Tensor, *, written: bool = False) -> Tensor:
        """A convolution whose strides allow no view as a matrix goes through scratch."""
        is_matrices = operand.ndim == len(self.geometry.stack) + 2
        return operand if is_matrices else plan.dense(operand, written=written).flatten(1)

    def own(self, tensor: Tensor) -> Tensor:
        """The rows of a scratch tensor whose state this process keeps."""
        return tensor[self.share.inner.rows(len(tensor))] if self.share.inner.shards else tensor

    def thin(self) -> Thin:
        offset = own_elements(self.share.cut, self.geometry.projected_shape).start
        grad = self.grad if self.reads_in_place else self.own(self.low_rank)
        return Thin(self.of, grad, self.own(self.direction), offset)

    @property
    def reads_in_place(self) -> bool:
        return self.of.slot.condensed and self.grad.is_contiguous()

    def down_job(self, plan: Plan) -> ProjectJob:
        """Of a two-sided projection, the first product is added to the plan, and the job is the second."""
        grad, left = self.grad, self.geometry.sides[-1]
        if len(self.bases) == 2:
            grad = plan.scratch(self.bases[True].shape)
            project.add_to(plan, [ProjectJob(self.grad, False, self.bases[False], grad)])
        return ProjectJob(grad, left, self.bases[left], self.low_rank, *self.row_squares)

    def back_job(self, plan: Plan, rule: Directions) -> ProjectBackJob | SgdJob:
        """This is the one job that moves a projected weight. A narrow one's move stays thin."""
        of, direction, left, move = self.of, self.direction, self.geometry.sides[0], self.of.move
        if len(self.bases) == 2:
            plan.call(Tensor.zero_, direction := plan.scratch(self.bases[True].shape))
            project_back.add_to(plan, [ProjectBackJob(direction, True, self.bases[True], self.direction, *ADD)])
        if of.slot.group["scale"] == "auto" and not self.has_residual:  # The residual makes an update whole again.
            move = move._replace(lr=plan.times(move.lr, rule.automatic_scale(of.slot)))
        if type(of.slot.param) is NarrowWeight:
            return SgdJob(direction, of.weight, of.seed, move)
        weight = self.matrices(plan, of.weight, written=True)
        job = ProjectBackJob(weight, left, self.bases[left], direction, move, of.seed)
        return job._replace(grad=self.grad, row_scale=self.row_scale[0]) if self.has_residual else job


def plan_projected(plan: Plan, parameters: Sequence[Operands], rule: Directions) -> None:
    sizes = list(map(_scratch_size, parameters))
    room = max(*sizes, _scratch_budget([each.slot.param for each in parameters]))
    for batch in batches(parameters, sizes, room):
        with plan.scope():
            weights = [_Weight(plan, each) for each in batch]
            bases = [(each.tiling.basis(left).inner, [own]) for each in weights for left, own in each.bases.items()]
            _exchange(plan, share_own_rows, bases)
            _find_directions(plan, weights, rule)
            _add_residuals(plan, [weight for weight in weights if weight.has_residual])
            _exchange(plan, share_own_rows, [(each.share.inner, [each.direction, *each.row_scale]) for each in weights])
            jobs = [weight.back_job(plan, rule) for weight in weights]
            project_back.add_to(plan, [job for job in jobs if isinstance(job, ProjectBackJob)])
            names = [weight.of.name for weight, job in zip(weights, jobs, strict=True) if isinstance(job, SgdJob)]
            sgd_update.add_to(plan, [job for job in jobs if isinstance(job, SgdJob)], names)


def _scratch_size(of: Operands) -> int:
    """In values. It is the same on every process, so that all form the same batches."""
    geometry, *_ = tiling = tiling_of(of.slot)
    rows, *others = geometry.projected_shape
    size = tiling.thin.outer.chunk(rows) * math.prod(others)
    size += (size + 2 * size // geometry.rank) * ("residual_norm" in of.state)
    size += 2 * math.prod(geometry.stack) * geometry.height * geometry.rank * (len(geometry.sides) == 2)
    size += sum(each.height * geometry.rank for each in map(tiling.basis, geometry.sides) if each.inner.shards)
    copied = of.weight.ndim > len(geometry.stack) + 2 and not of.slot.param.is_contiguous()
    return size + 2 * of.slot.param.numel() * copied


def _scratch_budget(params: list[Tensor]) -> int:
    """In values: well under the largest weight, but enough that small weights share their launches."""
    if params[0].is_cpu:
        return max(1 << 16, max(param.numel() * param.element_size() for param in params) // 24)
    sizes = [param.numel() for param in params]
    return max(1 << 21, max(sizes) // 5, sum(sizes) // 256)  # Each batch costs a GPU several launches.


def _exchange(plan: Plan, how: Callable[..., None], parts: Sequence[tuple[Cut, Sequence[Tensor]]]) -> None:
    """Tensors that are cut alike share their messages."""
    for cut in dict.fromkeys(cut for cut, _ in parts if cut.shards):
        how(plan, cut, [tensor for own, tensors in parts if own == cut for tensor in tensors])


def _find_directions(plan: Plan, weights: list[_Weight], rule: Directions) -> None:
    for weight in weights:
        if weight.of.slot.condensed and not weight.reads_in_place:
            plan.call(Tensor.copy_, weight.own(weight.low_rank), weight.grad)
    downs = {weight: weight.down_job(plan) for weight in weights if not weight.of.slot.condensed}
    direct = [weight for weight in downs if not (weight.has_residual or weight.share.inner.shards)]
    taken = rule.plan_fused(plan, [(downs[weight], weight.thin()) for weight in direct])
    fused = {weight for weight, is_taken in zip(direct, taken, strict=True) if is_taken}
    project.add_to(plan, [job for weight, job in downs.items() if weight not in fused])
    _exchange(plan, sum_own_rows, [(each.share.inner, [each.low_rank, *each.row_squares]) for each in downs])
    rule.plan(plan, [weight.thin() for weight in weights if weight not in fused])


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
    _exchange(plan, _sum_all, [(each.share.cut, [jobs[each].sums]) for each in weights if not each.geometry.stack])
    residual.fold_residual.add_to(plan, list(jobs.values()))


def _sum_all(plan: Plan, cut: Cut, sums: list[Tensor]) -> None:
    for group in cut.groups:
        plan.call(sum_whole, group, sums, temporary_bytes=48 * len(sums))
