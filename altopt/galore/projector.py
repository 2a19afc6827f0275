"""One weight's bases, as kernel jobs into and out of the low-rank space."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from altopt.galore.geometry import BASIS_KEYS, Geometry
from altopt.kernels.backends import Backend
from altopt.kernels.projection.spec import ProjectBackJob, ProjectJob
from altopt.kernels.update import NO_PARAMETER, Origin, WeightRule
from altopt.kernels.precision import full_precision
from altopt.kernels.projection.spec import project, project_back

_ADD = WeightRule(lr=-1.0, keep=1.0, stochastic=False)
_NO_ORIGIN = Origin(NO_PARAMETER, 0)


class Projector(NamedTuple):
    """Of a two-sided projection, the product on the small side runs at once and the job is the other one."""

    backend: Backend
    geometry: Geometry
    state: dict[str, Any]

    def low_rank_shape(self) -> tuple[int, ...]:
        """That of this process's moments; of the whole moments where each shard gives a term of a sum."""
        return self.geometry.moment_shape if self.geometry.mixes_rows else tuple(self.state["exp_avg"].shape)

    def down_job(self, grad: Tensor, low_rank: Tensor, row_squares: Tensor | None = None) -> ProjectJob:
        matrices, left = self.geometry.matrices(grad), self.geometry.sides[-1]
        if len(self.geometry.sides) == 2:
            halfway = torch.empty_like(self.state["left_basis"])
            project(self.backend, [ProjectJob(matrices, False, self.state["right_basis"], halfway)])
            matrices = halfway
        return ProjectJob(matrices, left, self.state[BASIS_KEYS[left]], low_rank, row_squares)

    def back_job(self, matrices: Tensor, direction: Tensor, move: WeightRule, origin: Origin) -> ProjectBackJob:
        left = self.geometry.sides[0]
        if len(self.geometry.sides) == 2:
            halfway = torch.zeros_like(self.state["left_basis"])
            project_back(
                self.backend, [ProjectBackJob(halfway, True, self.state["left_basis"], direction, _ADD, _NO_ORIGIN)]
            )
            direction = halfway
        return ProjectBackJob(matrices, left, self.state[BASIS_KEYS[left]], direction, move, origin)

    def down(self, grad: Tensor) -> Tensor:
        low_rank = grad.new_empty(self.low_rank_shape(), dtype=torch.float32)
        project(self.backend, [self.down_job(grad, low_rank)])
        return low_rank

    def down_like_galore_torch(self, grad: Tensor) -> Tensor:
        """A two-sided projection with galore-torch's own rounding.

        On the gradient that the bases came from, all but the diagonal is rounding, and Adam's first step scales that
        up: another order of summation moves a whole run by up to 1%.
        """
        with full_precision(grad.device):
            return (self.state["left_basis"].mT @ self.geometry.matrices(grad).float() @ self.state["right_basis"]).mT

    def overwrite(self, grad: Tensor, low_rank: Tensor) -> None:
        """Make `grad` the matrix in the subspace whose projection is `low_rank`."""
        matrices = self.geometry.matrices(grad).zero_()
        project_back(self.backend, [self.back_job(matrices, low_rank, _ADD, _NO_ORIGIN)])
        write_back(grad, matrices)


def write_back(tensor: Tensor, matrices: Tensor) -> None:
    """Finish a change to `Geometry.matrices(tensor)`, if that had to be a copy."""
    if matrices is not tensor and matrices.data_ptr() != tensor.data_ptr():
        tensor.copy_(matrices.view(tensor.shape))
