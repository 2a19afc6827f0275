"""Every backend's residual against the oracle, and the oracle against the formula."""

import math

import pytest
import torch

from altopt.kernels.projection.spec import ProjectBackJob, ProjectJob, project, project_back
from altopt.kernels.residual.spec import GROWTH_LIMIT, ResidualJob
from altopt.kernels.update import Move
from tests.kernels.arena import Arena, beside_oracle
from tests.kernels.cases import SEED, assert_residual_agrees, measure_and_fold, residual_job
from tests.variants import compiled

SHAPES = [(0, 4), (0, 3, 4), (1, 1), (37, 31), (64, 16), (5, 130), (600, 3), (3, 21, 8)]


def check(variant, build, **options):
    pairs = beside_oracle(variant, measure_and_fold, build, **options)
    for job, expected in pairs:
        assert_residual_agrees(job, expected)
    return [job for job, _ in pairs]


@compiled
@pytest.mark.parametrize("last_norm", [0.0, 0.5, 1e6], ids=["first", "limited", "free"])
def test_awkward_shapes(variant, last_norm):
    check(variant, lambda arena: [residual_job(arena, shape, last_norm=last_norm) for shape in SHAPES])


@compiled
def test_misaligned_tensors(variant):
    check(variant, lambda arena: [residual_job(arena, (2, 32, 16), last_norm=0.5)], misaligned=True)


@pytest.mark.parametrize("left", [False, True], ids=["right", "left"])
def test_the_three_steps_add_up_to_the_formula(variant, left):
    arena = Arena(variant.device)
    grad, direction, basis = arena.normal(30, 20), arena.normal(30, 4), torch.linalg.qr(arena.normal(20, 4)).Q
    low_rank = grad @ basis
    residual = (direction.norm(dim=1) / (low_rank.norm(dim=1) + 1e-8)).unsqueeze(1) * (grad - low_rank @ basis.T)
    last_norm = residual.norm() / 2
    update = direction @ basis.T + residual * GROWTH_LIMIT / 2

    placed_grad, placed_basis = arena.place(grad.T if left else grad), arena.place(basis)
    weight = torch.zeros_like(placed_grad)
    by_row, sums = (arena.output(30), arena.output(30)), arena.output(3, dtype=torch.float64)
    job = ResidualJob(arena.output(30, 4), arena.place(direction), *by_row, sums, arena.place(last_norm))
    project(variant.backend, [ProjectJob(placed_grad, left, placed_basis, job.low_rank, job.row_squares)])
    measure_and_fold(variant.backend, [job])
    move = Move(1.0, 1.0, False)
    back = ProjectBackJob(weight, left, placed_basis, job.direction, move, SEED, placed_grad, job.row_scale)
    project_back(variant.backend, [back])
    torch.testing.assert_close(-weight.cpu(), update.T if left else update, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(job.last_norm.cpu(), GROWTH_LIMIT * last_norm, rtol=1e-6, atol=0)


@pytest.mark.parametrize(("magnitude", "outside"), [(0.0, 1.0), (1.0, -0.01)], ids=["zero", "inside"])
def test_a_negligible_residual_is_not_remembered(variant, magnitude, outside):
    def build(arena):
        return [residual_job(arena, (20, 8), magnitude=magnitude, outside=outside, last_norm=3.0)]

    [job] = check(variant, build)
    assert job.last_norm == build(Arena(variant.device))[0].last_norm
    assert job.direction.isfinite().all()


@pytest.mark.parametrize(("negligible", "is_remembered"), [(1e-3, True), (0.5, False)])
def test_the_job_says_what_is_negligible(variant, negligible, is_remembered):
    [job] = check(variant, lambda arena: [residual_job(arena, (20, 8), outside=0.1)._replace(negligible=negligible)])
    assert bool(job.last_norm) == is_remembered


@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e30])
def test_a_row_that_is_not_finite_adds_nothing(variant, bad):
    def build(arena):
        job = residual_job(arena, (20, 19))
        low_rank, row_squares = job.low_rank.cpu().clone(), job.row_squares.cpu().clone()
        low_rank[3, 0] = low_rank[4, 18] = bad
        row_squares[7] = torch.tensor(bad).square()
        return [job._replace(low_rank=arena.place(low_rank), row_squares=arena.place(row_squares))]

    [job] = check(variant, build)
    assert (job.row_scale == 0).nonzero().flatten().tolist() == [3, 4, 7]
    assert all(values.isfinite().all() for values in (job.direction, job.sums[:2]))
    assert job.last_norm == 0
