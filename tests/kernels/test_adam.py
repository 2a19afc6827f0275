"""Every backend's Adam update against the oracle."""

import math

import pytest
import torch

from altopt.kernels.adam.spec import AdamJob, Coefficients, adam_update
from altopt.kernels.random import Seed
from altopt.kernels.update import Move
from tests.kernels.arena import DTYPES, Arena, beside_oracle
from tests.kernels.cases import (
    COEFFICIENTS,
    MOVE,
    SEED,
    adam_job,
    assert_adam_agrees,
    moment_values,
    stored_moments,
    torch_coefficients,
)
from tests.variants import Variant, compiled

SIZES = (0, 1, 7, 255, 256, 257, 1000, 4099)
both_widths = pytest.mark.parametrize("bits", [8, 32])


def check(variant, build, **options):
    for job, expected in beside_oracle(variant, adam_update, build, **options):
        assert_adam_agrees(job, expected)


@compiled
@both_widths
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_moves_weights_of_awkward_sizes(variant, bits, dtype):
    check(variant, lambda arena: [adam_job(arena, size, bits, dtype) for size in SIZES])


@compiled
@both_widths
@pytest.mark.parametrize("in_place", [False, True])
def test_gives_the_direction(variant, bits, in_place):
    def build(arena):
        jobs = [adam_job(arena, size, bits, move=None) for size in SIZES]
        return [job._replace(grad=job.target.copy_(job.grad)) for job in jobs] if in_place else jobs

    check(variant, build)


@compiled
@pytest.mark.parametrize("misaligned", [False, True])
def test_one_call_mixes_dtypes_widths_and_coefficients(variant, misaligned):
    def build(arena):
        kinds = [(bits, dtype, grad) for bits in (8, 32) for dtype in DTYPES.values() for grad in DTYPES.values()]
        jobs = [
            adam_job(
                arena,
                300 + 8 * index,
                *kind,
                coefficients=Coefficients(0.5 + index / 40, 0.9 + index / 200, 1e-6, 1 / (1 + index)),
                move=Move(1e-3 * (1 + index), 1 - index / 100, stochastic=index % 3 != 0),
                seed=Seed(index, 100 - index),
            )
            for index, kind in enumerate(kinds)
        ]
        return [*jobs, adam_job(arena, 300, move=None)]

    check(variant, build, misaligned=misaligned)


@compiled
def test_tensors_longer_than_a_task(variant):
    check(variant, lambda arena: [adam_job(arena, 40_001, 8, torch.bfloat16), adam_job(arena, 33_000, 32)])


@compiled
def test_only_empty_tensors(variant):
    check(variant, lambda arena: [adam_job(arena, 0), adam_job(arena, 0, 32)])


@compiled
@pytest.mark.parametrize("seed", [Seed(0, 1), Seed(70_000, 2**31 + 5, 768), Seed(1, 2, 2**32 - 300)], ids=str)
def test_draws_the_oracles_random_bits(variant, seed):
    check(variant, lambda arena: [adam_job(arena, 1500, 8, torch.bfloat16, seed=seed)])


@compiled
@both_widths
def test_scales_the_gradient(variant, bits):
    check(variant, lambda arena: [adam_job(arena, 600, bits, grad_scale=scale) for scale in (0.25, 0.0, 1e30)])


@compiled
@both_widths
@pytest.mark.parametrize("magnitude", [1e-40, 1e-36, 1e-21, 1e-18, 1e19])
def test_denormal_and_huge_blocks(variant, bits, magnitude):
    check(variant, lambda arena: [adam_job(arena, 600, bits, magnitude=magnitude)])


@both_widths
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf, -2e19])
def test_an_unusable_entry_keeps_its_moments_and_is_flagged(variant, bits, bad):
    places = [0, 255, 256, 599]

    def build(arena):
        spoilt = [adam_job(arena, 600, bits, spoil=[(place, bad)], move=None) for place in places]
        return [adam_job(arena, 600, bits), *spoilt, adam_job(arena, 600, bits, torch.bfloat16, spoil=[(9, bad)])]

    check(variant, build)
    jobs = build(Arena(variant.device))
    before = [[values.clone() for values in moment_values(job.moments)] for job in jobs]
    assert adam_update(variant.backend, jobs).tolist() == [0, 1, 1, 1, 1, 1]
    for job, old, place in zip(jobs[1:], before[1:], places, strict=False):
        assert job.target[place] == 0
        assert all(values.isfinite().all() for values in (job.target, *moment_values(job.moments)))
        if bits == 32:
            assert [values[place] for values in job.moments[:2]] == [values[place] for values in old]


@both_widths
def test_zero_over_zero_is_no_move(variant, bits):
    arena, zeros = Arena(variant.device), torch.zeros(300)
    moments = stored_moments(arena, zeros, zeros, bits)
    job = AdamJob(arena.place(zeros), arena.output(300), moments, COEFFICIENTS._replace(eps=0.0), SEED)
    assert adam_update(variant.backend, [job]).tolist() == [0]
    assert not any(values.any() for values in (job.target, *moment_values(moments)))


@compiled
@both_widths
def test_without_eps(variant, bits):
    check(variant, lambda arena: [adam_job(arena, 600, bits, coefficients=COEFFICIENTS._replace(eps=0.0), move=None)])


def test_follows_torch_adamw(variant):
    arena, zeros = Arena(variant.device), torch.zeros(300)
    theirs = arena.normal(300)
    ours, moments = arena.place(theirs), stored_moments(arena, zeros, zeros, 32)
    optimizer = torch.optim.AdamW([theirs], lr=0.01, eps=1e-3, weight_decay=0.0)
    for step in range(1, 6):
        theirs.grad = 0.01 * arena.normal(300)
        optimizer.step()
        coefficients = torch_coefficients(step, 1e-3)
        job = AdamJob(arena.place(theirs.grad), ours, moments, coefficients, Seed(0, step), Move(0.01, 1.0, False))
        adam_update(variant.backend, [job])
    torch.testing.assert_close(ours.cpu(), theirs, rtol=1e-6, atol=1e-7)


def _moved(variant, weights, move):
    """`weights` after a step along a direction of exactly one."""
    arena, ones = Arena(variant.device), torch.ones(weights.shape)
    moments = stored_moments(arena, ones, ones, 32)
    job = AdamJob(arena.place(ones), arena.place(weights), moments, Coefficients(0.9, 0.9, 0.0, 1.0), SEED, move)
    adam_update(variant.backend, [job])
    return job.target.cpu().double()


@pytest.mark.parametrize(
    ("dtype", "value", "spacing"),
    [
        (torch.bfloat16, 1.5, 2**-7),
        (torch.float16, -1.5, 2**-10),
        (torch.float16, 2**-14, 2**-24),
        (torch.float16, 3 * 2**-24, 2**-24),
        (torch.float16, 0.0, 2**-24),
    ],
    ids=["bf16", "fp16", "into the subnormals", "subnormal", "zero"],
)
def test_a_16_bit_weight_moves_without_bias_by_less_than_its_spacing(variant, dtype, value, spacing):
    weights, lr = torch.full((16_384,), value, dtype=dtype), spacing / 10
    moved = _moved(variant, weights, Move(lr, 1.0, True))
    assert set(moved.tolist()) == {value, value - spacing}
    assert (value - moved.mean()) / lr == pytest.approx(1, abs=0.08)
    assert (_moved(variant, weights[:256], Move(lr, 1.0, False)) == value).all()


@compiled
@pytest.mark.parametrize("lr", [0.0, 5 * 2**-27, 3.0])
def test_every_fp16_value_rounds_to_the_oracles_bits(variant, lr):
    weights = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    weights, move = weights[~weights.isnan()], Move(lr, 1 + 2**-12, True)
    found, expected = (_moved(each, weights, move) for each in (variant, Variant("reference", torch.device("cpu"))))
    assert torch.equal(found.view(torch.int64), expected.view(torch.int64))


@pytest.mark.parametrize("stochastic", [False, True])
def test_fp16_saturates(variant, stochastic):
    weights = torch.full((20,), -65504.0, dtype=torch.float16)
    assert (_moved(variant, weights, Move(1000.0, 1.0, stochastic)) == -65504).all()


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_a_nan_weight_is_not_hidden(variant, dtype):
    assert _moved(variant, torch.full((20,), math.nan, dtype=dtype), MOVE).isnan().all()
