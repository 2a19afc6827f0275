"""The `reference` backend works on a slab of a large tensor at a time."""

import pytest
import torch

import altopt
from altopt.kernels import slabs
from tests.memory import PeakOfNewTensors
from tests.training import assert_identical, give_gradients, parameters, relative_error, snapshot, train

PROJECTIONS = [{"proj_type": side, "residual": True} for side in ("left", "right")]


def build(shape, dtype, **keys):
    return altopt.AdamW8bit([{"params": parameters(shape, dtype=dtype), **keys}], lr=1e-2, backend="reference")


@pytest.fixture
def small_slabs(monkeypatch):
    return lambda: monkeypatch.setattr(slabs, "_SMALLEST_SLAB", 512)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("keys", [{}, *({"rank": 4, **keys} for keys in PROJECTIONS)], ids=str)
def test_a_step_takes_at_most_four_extra_bytes_a_weight(small_slabs, dtype, keys):
    small_slabs()
    optimizer = build((512, 256), dtype, **keys)
    train(optimizer, 1)
    give_gradients(optimizer, 1)
    with PeakOfNewTensors() as peak:
        optimizer.step()
    assert 0 < peak.bytes <= 4 * 512 * 256


def test_slabs_change_no_bit_of_an_adam_step(small_slabs):
    whole, cut = (build((70, 61), torch.bfloat16) for _ in range(2))
    train(whole, 3)
    small_slabs()
    train(cut, 3)
    assert_identical(snapshot(cut), snapshot(whole))


@pytest.mark.parametrize("keys", PROJECTIONS, ids=str)
@pytest.mark.parametrize("shape", [(70, 61), (3, 40, 30), (7, 12, 20)])
def test_slabs_leave_a_projected_step_and_its_random_bits(small_slabs, shape, keys):
    expected = train(build(shape, torch.bfloat16, rank=4, **keys), 2)
    small_slabs()
    assert relative_error(train(build(shape, torch.bfloat16, rank=4, **keys), 2), expected) < 1e-3
