"""Every backend's two matrix products against the oracle. On whole numbers they must agree to the bit."""

import itertools
import math

import pytest
import torch

from altopt.kernels.projection.spec import project, project_adam, project_back
from altopt.kernels.random import Seed
from altopt.kernels.update import Move
from tests.kernels.arena import DTYPES, LAYOUTS, beside_oracle
from tests.kernels.cases import (
    MOVE,
    assert_adam_agrees,
    assert_projection_close,
    assert_weight_close,
    back_job,
    project_adam_job,
    project_job,
)
from tests.variants import compiled, on

# Shapes with their ranks.
AWKWARD = [
    ((0, 5), 2),
    ((5, 0), 2),
    ((0, 4, 6), 3),
    ((1, 1), 1),
    ((1, 40), 1),
    ((64, 32), 16),
    ((67, 45), 31),
    ((257, 19), 1),
    ((140, 133), 130),
    ((3, 35, 50), 7),
    ((2, 32, 64), 32),
]
# Across the CPU's blocks and tasks in each direction.
LARGE = [((2100, 70), 20), ((70, 1600), 64), ((400, 410), 400)]

each_side = pytest.mark.parametrize("left", [False, True], ids=["right", "left"])
each_dtype = pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
cpu_builds = on("cpp-avx512", "cpp-avx2", "cpp-portable")


def check_projection(variant, build, **options):
    for job, expected in beside_oracle(variant, project, build, **options):
        assert torch.equal(job.low_rank.cpu(), expected.low_rank)
        assert expected.row_squares is None or torch.equal(job.row_squares.cpu(), expected.row_squares)


def check_fused(variant, build, **options):
    for job, expected in beside_oracle(variant, project_adam, build, **options):
        assert_adam_agrees(job.adam, expected.adam)


def check_back(variant, build, **options):
    for job, expected in beside_oracle(variant, project_back, build, **options):
        assert torch.equal(job.weight.cpu(), expected.weight)


def every_kind():
    return itertools.product([False, True], DTYPES.values(), LAYOUTS)


@compiled
@each_side
@each_dtype
def test_projects_awkward_shapes(variant, left, dtype):
    check_projection(
        variant, lambda arena: [project_job(arena, *case, left, dtype, squares=case[1] != 16) for case in AWKWARD]
    )


@compiled
@each_side
@pytest.mark.parametrize(("bits", "dtype"), [(8, torch.float32), (8, torch.bfloat16), (32, torch.float16)], ids=str)
def test_projects_and_updates_awkward_shapes(variant, left, bits, dtype):
    check_fused(variant, lambda arena: [project_adam_job(arena, *case, left, dtype, bits=bits) for case in AWKWARD])


@compiled
@each_side
@each_dtype
@pytest.mark.parametrize("residual", [False, True], ids=["plain", "residual"])
def test_projects_back_awkward_shapes(variant, left, dtype, residual):
    grad = (dtype, "contiguous") if residual else None
    check_back(variant, lambda arena: [back_job(arena, *case, left, dtype, residual=grad) for case in AWKWARD])


@compiled
@pytest.mark.parametrize("misaligned", [False, True])
def test_one_call_mixes_sides_dtypes_and_strides(variant, misaligned):
    def check(how, job, **fields):
        how(
            variant,
            lambda arena: [job(arena, (2, 35, 48), 16, *kind, **fields) for kind in every_kind()],
            misaligned=misaligned,
        )

    check(check_projection, project_job, squares=True)
    check(check_fused, project_adam_job)
    check(check_back, back_job)


@compiled
@each_side
def test_a_gradient_unlike_its_weight(variant, left):
    pairs = itertools.product([(torch.float32, "contiguous"), (torch.bfloat16, "transposed")], DTYPES.values(), LAYOUTS)
    kinds = [(weight, grad) for weight, *grad in pairs]
    check_back(variant, lambda arena: [back_job(arena, (35, 48), 5, left, *own, residual=grad) for own, grad in kinds])


@cpu_builds
@each_side
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_matrices_larger_than_a_block(variant, left, dtype):
    check_projection(variant, lambda arena: [project_job(arena, *case, left, dtype, squares=True) for case in LARGE])
    grad = (dtype, "contiguous")
    check_back(variant, lambda arena: [back_job(arena, *case, left, dtype, residual=grad) for case in LARGE])


@compiled
@each_side
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_draws_the_oracles_random_bits(variant, left, dtype):
    origins = [Seed(0, 1), Seed(70_000, 2**31 + 5, 768), Seed(1, 2, 2**32 - 300)]
    case = ((2, 20, 33), 16, left, dtype)
    check_fused(variant, lambda arena: [project_adam_job(arena, *case, seed=seed) for seed in origins])
    check_back(variant, lambda arena: [back_job(arena, *case, seed=seed) for seed in origins])


@compiled
def test_rounds_to_nearest_when_asked(variant):
    nearest = MOVE._replace(stochastic=False)
    check_back(variant, lambda arena: [back_job(arena, (35, 48), 9, False, torch.bfloat16, move=nearest)])


@compiled
def test_fp16_saturates(variant):
    huge = Move(2.0**14, 1.0, False)
    check_back(variant, lambda arena: [back_job(arena, (35, 48), 9, False, torch.float16, move=huge)])


@compiled
@each_side
@each_dtype
def test_products_keep_their_precision(variant, left, dtype):
    case = ((70, 90), 40, left, dtype)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(variant.device.type, dtype=torch.bfloat16):
            [down] = beside_oracle(variant, project, lambda arena: [project_job(arena, *case, magnitude=1.0)])
            [back] = beside_oracle(variant, project_back, lambda arena: [back_job(arena, *case, magnitude=1.0)])
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_projection_close(*down)
    assert_weight_close(*back)


def spoil(arena, job, bad):
    """The job with a gradient that is `bad` at one place in row 20, as the projection sees it."""
    grad = job.grad.cpu().clone()
    (grad.mT if job.left else grad)[20, 33] = bad
    return job._replace(grad=arena.place(grad, read_only=True))


@each_side
@each_dtype
@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_an_entry_that_is_not_finite_spoils_only_its_row(variant, left, dtype, bad):
    case = ((37, 35), 9, left, dtype)
    [(job, expected)] = beside_oracle(
        variant, project, lambda arena: [spoil(arena, project_job(arena, *case, squares=True), bad)]
    )
    others = torch.arange(len(job.low_rank)) != 20
    assert torch.equal(job.low_rank.cpu()[others], expected.low_rank[others])
    assert not job.low_rank[20].isfinite().any()
    assert torch.equal(job.row_squares.isfinite().cpu(), others)

    def fused(arena):
        clean, other = project_adam_job(arena, *case), project_adam_job(arena, *case)
        return [clean, other._replace(project=spoil(arena, other.project, bad))]

    check_fused(variant, fused)

    def back(arena):
        job = spoil(arena, back_job(arena, *case, residual=(dtype, "contiguous")), bad)
        return [job._replace(row_scale=arena.place(job.row_scale.cpu() * others))]

    check_back(variant, back)
