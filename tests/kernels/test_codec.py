"""The 8-bit code maps, and each backend's rounding to them, seen through the Adam update."""

import pytest
import torch

from altopt.kernels.adam.spec import adam_update
from altopt.kernels.adam.spec import BLOCK_SIZE, AdamJob, Moments
from altopt.kernels.update import Coefficients, Seed
from altopt.kernels.codec import code_map
from altopt.kernels.random import moment_noise
from tests.kernels.arena import CPU, Arena, beside_oracle
from tests.kernels.cases import SEED, assert_adam_agrees, moment_values, stored_moments
from tests.variants import compiled

FORGETFUL = Coefficients(0.0, 0.0, 0.0, 1.0)


def encoding_job(arena, values):
    """Stores `values` as M and their squares as V, in blocks whose largest is 1."""
    blocks = values.view(-1, BLOCK_SIZE - 1)
    grad = torch.cat([blocks, torch.ones(len(blocks), 1)], dim=1)
    zeros = torch.zeros_like(grad)
    return AdamJob(
        arena.place(grad), arena.output(*grad.shape), stored_moments(arena, zeros, zeros, 8), FORGETFUL, SEED
    )


def stored(variant, values):
    job = encoding_job(Arena(variant.device), values)
    adam_update(variant.backend, [job])
    return [moment[:, :-1].double() for moment in moment_values(job.moments)]


@pytest.mark.parametrize("signed", [True, False])
def test_the_code_map_is_that_of_bitsandbytes(signed):
    theirs = pytest.importorskip("bitsandbytes.functional").create_dynamic_map(signed=signed)
    torch.testing.assert_close(code_map(signed, CPU), theirs, rtol=3e-7, atol=0)


def test_every_code_decodes_to_its_value_and_encodes_to_itself(variant):
    arena, codes = Arena(variant.device), torch.arange(256, dtype=torch.uint8)
    moments = Moments(*map(arena.place, (codes, codes, torch.tensor([3.0]), torch.tensor([5.0]))))
    m, v = moment_values(moments)
    job = AdamJob(arena.place(torch.zeros(256)), arena.output(256), moments, Coefficients(1.0, 1.0, 1e-3, 1.0), SEED)
    adam_update(variant.backend, [job])
    torch.testing.assert_close(job.target.cpu(), m / (v.sqrt() + 1e-3), rtol=1e-6, atol=0)
    assert moments.m.tolist() == moments.v.tolist() == codes.tolist()


@compiled
@pytest.mark.parametrize("signed", [True, False])
def test_rounds_as_the_oracle_between_every_two_codes(variant, signed):
    levels = code_map(signed, CPU)
    between = torch.lerp(levels[:-1], levels[1:], torch.linspace(0.01, 0.99, 40).unsqueeze(1))
    values = between if signed else between.sqrt()
    [(job, expected)] = beside_oracle(variant, adam_update, lambda arena: [encoding_job(arena, values)])
    assert_adam_agrees(job, expected)


# Within a decade, in the gap between two, in the last half step, and below the first code.
@pytest.mark.parametrize("value", [-0.5, 0.1025, 0.998, 2e-7])
def test_rounding_is_unbiased(variant, value):
    count = 16 * (BLOCK_SIZE - 1)
    m, v = stored(variant, torch.full((count,), value))
    for values, mean in [(m, value), (v, value**2)] if value**2 > 1e-6 else [(m, value)]:
        below, above = values.unique()
        assert below < mean < above
        assert abs(values.mean() - mean) < 4 * (above - below) / (2 * count**0.5)


def test_each_element_is_rounded_without_bias_over_the_steps():
    """The elements of a block share one hash."""
    like = torch.empty(2 * BLOCK_SIZE)
    steps = [torch.stack(moment_noise(like, Seed(3, step))) for step in range(1, 2001)]
    noise = (torch.stack(steps) + 0.5) / 65536 - 0.5
    spread = (12 * len(noise)) ** -0.5
    assert noise.mean(0).abs().max() < 5 * spread
    # One step tells nothing of the next, one moment nothing of the other, one block nothing of its neighbour.
    for first, second in ((noise[1:], noise[:-1]), noise.unbind(1), noise.split(BLOCK_SIZE, dim=2)):
        assert (first * second).mean(0).abs().max() < 5 * spread / 12**0.5


def test_a_positive_second_moment_stays_positive(variant):
    values = torch.logspace(-22, -3, BLOCK_SIZE - 1)
    values[::5] = 0
    _, v = stored(variant, values)
    assert torch.equal(v.flatten() > 0, values > 0)


def test_minus_one_takes_the_lowest_code(variant):
    m, _ = stored(variant, torch.full((BLOCK_SIZE - 1,), -1.0))
    assert (m == code_map(True, CPU)[0]).all()
