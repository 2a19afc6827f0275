"""Every backend's plain move, and its conversions of 8-bit moments, against the oracle."""

import math

import pytest
import torch

from altopt.kernels.moments.spec import decode_moments, encode_moments
from altopt.kernels.random import Seed
from altopt.kernels.sgd.spec import sgd_update
from tests.kernels.arena import DTYPES, Arena, assert_within, beside_oracle
from tests.kernels.cases import MOVE, SEED, convert_job, sgd_job
from tests.variants import compiled

SIZES = (0, 1, 7, 255, 256, 257, 1000, 33_001)
either_alignment = pytest.mark.parametrize("misaligned", [False, True])


@compiled
@either_alignment
def test_moves_weights_of_any_size_and_dtypes(variant, misaligned):
    def build(arena):
        mixed = [sgd_job(arena, 300, dtype, other) for dtype in DTYPES.values() for other in DTYPES.values()]
        return mixed + [sgd_job(arena, size, torch.bfloat16) for size in SIZES]

    for job, expected in beside_oracle(variant, sgd_update, build, misaligned=misaligned):
        assert torch.equal(job.weight.cpu(), expected.weight)


@pytest.mark.parametrize("bad", [math.nan, -math.inf, 2e19])
def test_an_unusable_entry_only_decays_and_is_flagged(variant, bad):
    arena = Arena(variant.device)
    jobs = [sgd_job(arena, 600), sgd_job(arena, 600, spoil=bad)]
    expected = (jobs[1].weight - MOVE.lr * jobs[1].direction.where(jobs[1].direction.abs() < 9, 0)) * MOVE.keep
    assert sgd_update(variant.backend, jobs).tolist() == [0, 1]
    assert torch.equal(jobs[1].weight, expected)


@compiled
@either_alignment
def test_decodes(variant, misaligned):
    def build(arena):
        return [convert_job(arena, size, decodes=True) for size in SIZES]

    for job, expected in beside_oracle(variant, decode_moments, build, misaligned=misaligned):
        assert_within(job.m, expected.m, 1e-6 * expected.m.abs())
        assert_within(job.v, expected.v, 1e-6 * expected.v)


@compiled
@either_alignment
@pytest.mark.parametrize("seed", [SEED, Seed(1, 2, 2**32 - 512)], ids=str)
def test_encodes_with_the_oracles_random_bits(variant, misaligned, seed):
    def build(arena):
        return [convert_job(arena, size, decodes=False, seed=seed) for size in SIZES]

    for job, expected in beside_oracle(variant, encode_moments, build, misaligned=misaligned):
        for found, wanted in zip(job.moments[:2], expected.moments[:2], strict=True):
            assert (found.cpu().int() - wanted.int()).abs().sum() <= 1 + wanted.numel() / 500
        for found, wanted in zip(job.moments[2:], expected.moments[2:], strict=True):
            assert torch.equal(found.cpu(), wanted)
