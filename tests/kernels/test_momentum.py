"""Every backend's momentum update against the oracle."""

import math

import pytest
import torch

from altopt.kernels import codec, nibbles
from altopt.kernels.momentum.spec import momentum_update
from altopt.kernels.random import Seed
from tests.kernels.arena import CPU, DTYPES, Arena, assert_within, beside_oracle, last_place
from tests.kernels.cases import momentum_job
from tests.variants import compiled

SIZES = (0, 2, 62, 64, 66, 256, 258, 1008, 33_002)
each_width = pytest.mark.parametrize("bits", [32, 8, 4])


def values_of(job):
    stored = job.momentum.cpu()
    if job.bits == 32:
        return stored
    return (
        nibbles.decode(stored, job.absmax.cpu())
        if job.bits == 4
        else codec.decode(stored, job.absmax.cpu(), signed=True)
    )


def assert_agrees(job, expected):
    scale = float(expected.direction.abs().max()) if len(expected.grad) else 0.0
    assert_within(job.direction, expected.direction, 1e-6 * scale + last_place(expected.direction))
    assert_within(job.norms, expected.norms, 1e-5 * expected.norms)
    if job.bits == 32:
        assert_within(job.momentum, expected.momentum, 1e-6 * scale)
    else:
        assert_within(job.absmax, expected.absmax, 1e-5 * expected.absmax)
        assert (job.momentum.cpu() != expected.momentum).sum() <= 1 + len(job.momentum) / 500
        assert_within(values_of(job), values_of(expected), 0.3 * scale)


@compiled
@each_width
@pytest.mark.parametrize("misaligned", [False, True])
def test_any_size_and_dtypes(variant, bits, misaligned):
    def build(arena):
        sized = [momentum_job(arena, size, bits) for size in SIZES + (1, 257) * (bits > 4)]
        typed = [momentum_job(arena, 320, bits, dtype, torch.bfloat16, nesterov=False) for dtype in DTYPES.values()]
        extreme = [momentum_job(arena, 600, bits, magnitude=magnitude) for magnitude in (1e-30, 4e18)]
        return [*sized, *typed, *extreme, momentum_job(arena, 1024, bits, seed=Seed(1, 2, 2**32 - 512))]

    for job, expected in beside_oracle(variant, momentum_update, build, misaligned=misaligned):
        assert_agrees(job, expected)


@each_width
@pytest.mark.parametrize("bad", [math.nan, -math.inf, 2e19])
def test_an_unusable_entry_keeps_its_momentum_and_is_flagged(variant, bits, bad):
    arena = Arena(variant.device)
    jobs = [momentum_job(arena, 600, bits), momentum_job(arena, 600, bits, spoil=bad)]
    before = values_of(jobs[1]).clone()
    assert momentum_update(variant.backend, jobs).tolist() == [0, 1]
    assert jobs[1].direction[300] == 0
    assert abs(values_of(jobs[1])[300] - before[300]) <= (0 if bits == 32 else before.abs().max() / 7)
    assert jobs[1].norms.norm().item() == pytest.approx(jobs[1].direction.norm().item(), rel=1e-5)


def test_the_4_bit_codes_are_sevenths_in_twos_complement_low_half_first():
    codes, absmax = nibbles.encode(torch.tensor([14.0, -14.0, 0.0, -2.1, 5.9, 0.9]))
    assert (codes.tolist(), absmax.tolist()) == ([0x97, 0xF0, 0x03], [14.0])
    assert nibbles.decode(codes, absmax).tolist() == pytest.approx([14, -14, 0, -2, 6, 0])


def test_a_job_that_does_not_fit_is_refused():
    job = momentum_job(Arena(CPU), 128, 4)
    for wrong in ({"bits": 8}, {"absmax": None}, {"norms": job.norms[:1]}, {"direction": job.direction[1:]}):
        with pytest.raises(ValueError, match=r"shape|absolute maxima"):
            job._replace(**wrong).check()
