"""The 8-bit codes, and each backend's rounding to them, seen through the Adam update."""

import pytest
import torch

from altopt.kernels.adam.spec import AdamJob, Coefficients, adam_update
from altopt.kernels.codec import BLOCK_SIZE, decode
from altopt.kernels.moments.spec import Moments
from altopt.kernels.random import Seed, moment_noise
from altopt.optim.formats.coded import eight_bit_of_version
from tests.kernels.arena import Arena, beside_oracle
from tests.kernels.cases import SEED, assert_adam_agrees, moment_values, stored_moments
from tests.variants import compiled

FORGETFUL = Coefficients(0.0, 0.0, 0.0, 1.0)


def levels_of(signed):
    return decode(torch.arange(256, dtype=torch.uint8), torch.ones(1), signed=signed).sort().values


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
def test_the_codes_of_format_1_are_those_of_bitsandbytes(signed):
    theirs = pytest.importorskip("bitsandbytes.functional").create_dynamic_map(signed=signed)
    torch.testing.assert_close(torch.tensor(eight_bit_of_version(1, signed).table), theirs, rtol=3e-7, atol=0)


def test_every_code_decodes_to_its_value_and_encodes_to_itself(variant):
    arena, codes = Arena(variant.device), torch.arange(256, dtype=torch.uint8)
    moments = Moments(*map(arena.place, (codes, codes, torch.tensor([3.0]), torch.tensor([5.0]))))
    m, v = moment_values(moments)
    job = AdamJob(arena.place(torch.zeros(256)), arena.output(256), moments, Coefficients(1.0, 1.0, 1e-3, 1.0), SEED)
    adam_update(variant.backend, [job])
    torch.testing.assert_close(job.target.cpu(), m / (v.sqrt() + 1e-3), rtol=1e-6, atol=0)
    assert moments.v.tolist() == codes.tolist()
    assert torch.equal(moments.m.cpu()[codes != 128], codes[codes != 128])  # That one is −0.
    assert m[0] == v[0] == m[128] == 0


@compiled
@pytest.mark.parametrize("signed", [True, False])
def test_rounds_as_the_oracle_between_every_two_codes(variant, signed):
    levels = levels_of(signed)
    between = torch.lerp(levels[:-1], levels[1:], torch.linspace(0.01, 0.99, 40).unsqueeze(1))
    values = between if signed else between.sqrt()
    [(job, expected)] = beside_oracle(variant, adam_update, lambda arena: [encoding_job(arena, values)])
    assert_adam_agrees(job, expected)


# Within an octave, across the edge of one, in the last step, and below the first code.
@pytest.mark.parametrize("value", [-0.5, 0.254, 0.99, 1e-4])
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


@pytest.mark.parametrize("extreme", [-1.0, 1.0])
def test_a_blocks_extremes_are_kept(variant, extreme):
    m, v = stored(variant, torch.full((16 * (BLOCK_SIZE - 1),), extreme))
    assert (m == extreme).all()
    assert (v == 1).all()


def test_the_largest_second_moment_decodes_to_a_finite_number(variant):
    arena, top = Arena(variant.device), torch.full((256,), 255, dtype=torch.uint8)
    for below in range(8):
        largest = (torch.tensor([torch.finfo().max]).view(torch.int32) - below).view(torch.float32)
        moments = Moments(*map(arena.place, (top, top, largest.sqrt(), largest)))
        job = AdamJob(arena.place(torch.zeros(256)), arena.output(256), moments, Coefficients(0.9, 0.9, 0.0, 1.0), SEED)
        adam_update(variant.backend, [job])
        assert job.target.cpu().tolist() == pytest.approx([-(0.9**0.5)] * 256, rel=1e-5)
        assert all(values.isfinite().all() for values in moment_values(moments))
