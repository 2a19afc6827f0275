"""One weight's bases, as kernel jobs into and out of the low-rank space."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from altopt.galore.geometry import BASIS_KEYS, Geometry
from altopt.kernels.backends import Backend
from altopt.kernels.plan import Plan, run_now
from altopt.kernels.precision import full_precision
from altopt.kernels.projection.spec import ProjectBackJob, ProjectJob, project, project_back
from altopt.kernels.random import Seed
from altopt.kernels.update import Move

_ADD = Move(lr=-1.0, keep=1.0, stochastic=False), Seed(0, 0)


class Projector(NamedTuple):
    """Of a two-sided projection, the product on the small side is added to the plan, and the job is the other one."""

    geometry: Geometry
    bases: tuple[Tensor, ...]
    """In the order of the geometry's sides."""
    low_rank_shape: tuple[int, ...]
    """That of this process's moments; of the whole moments where each shard gives a term of a sum."""

    def matrices(self, plan: Plan, operand: Tensor, *, written: bool = False) -> Tensor:
        """A convolution whose strides allow no view as a matrix goes through scratch."""
        is_matrices = operand.ndim == len(self.geometry.stack) + 2
        return operand if is_matrices else plan.dense(operand, written=written).flatten(1)

    def down_job(self, plan: Plan, grad: Tensor, low_rank: Tensor, row_squares: Tensor | None = None) -> ProjectJob:
        if len(self.bases) == 2:
            halfway = plan.scratch(self.bases[1].shape)
            project.add_to(plan, [ProjectJob(grad, False, self.bases[0], halfway)])
            grad = halfway
        return ProjectJob(grad, self.geometry.sides[-1], self.bases[-1], low_rank, row_squares)

    def back_job(self, plan: Plan, weight: Tensor, direction: Tensor, move: Move, seed: Seed) -> ProjectBackJob:
        if len(self.bases) == 2:
            halfway = plan.scratch(self.bases[1].shape)
            plan.call(Tensor.zero_, halfway)
            project_back.add_to(plan, [ProjectBackJob(halfway, True, self.bases[1], direction, *_ADD)])
            direction = halfway
        return ProjectBackJob(weight, self.geometry.sides[0], self.bases[0], direction, move, seed)

    def down(self, backend: Backend, grad: Tensor) -> Tensor:
        """The projected gradient, outside a step."""

        def write(plan: Plan, projector: Projector, grad: Tensor, low_rank: Tensor) -> None:
            project.add_to(plan, [projector.down_job(plan, projector.matrices(plan, grad), low_rank)])

        run_now(backend, write, self, grad, low_rank := grad.new_empty(self.low_rank_shape, dtype=torch.float32))
        return low_rank

    def overwrite(self, backend: Backend, grad: Tensor, low_rank: Tensor) -> None:
        """Make `grad` the matrix in the subspace whose projection is `low_rank`."""

        def write(plan: Plan, projector: Projector, grad: Tensor, low_rank: Tensor) -> None:
            matrices = projector.matrices(plan, grad, written=True)
            project_back.add_to(plan, [projector.back_job(plan, matrices, low_rank, *_ADD)])

        run_now(backend, write, self, grad.zero_(), low_rank)

    def down_like_galore_torch(self, grad: Tensor) -> Tensor:
        """A two-sided projection with galore-torch's own rounding.

        On the gradient that the bases came from, all but the diagonal is rounding, and Adam's first step scales that
        up: another order of summation moves a whole run by up to 1%.
        """
        with full_precision(grad.device):
            return (self.bases[1].mT @ self.geometry.matrices(grad).float() @ self.bases[0]).mT


def projector_of(geometry: Geometry, state: Mapping[str, Any]) -> Projector:
    shape = geometry.moment_shape if geometry.mixes_rows else tuple(state["exp_avg"].shape)
    return Projector(geometry, tuple(state[BASIS_KEYS[left]] for left in geometry.sides), shape)
