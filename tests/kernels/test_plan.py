"""A plan holds no values, takes its memory first, and cannot lose work in silence."""

import pytest
import torch
from torch import Tensor

from altopt.kernels.backends import Backend
from altopt.kernels.plan import Plan, batches
from tests.kernels.arena import CPU
from tests.memory import PeakOfNewTensors


@pytest.fixture
def plan():
    return Plan(Backend("reference"), CPU)


def test_it_runs_on_whatever_tensors_and_numbers_it_is_bound_to(plan):
    operand, factor = plan.operand(torch.empty(4, 6)), plan.number()
    plan.call(Tensor.mul_, operand[1:, ::2], factor)
    for number in (2.0, 3.0):
        tensor, expected = torch.ones(5, 6)[1:], torch.ones(4, 6)
        expected[1:, ::2] = number
        plan.bind([tensor], [number]).execute()
        assert torch.equal(tensor, expected)


def test_binding_takes_the_memory_and_scopes_share_it(plan):
    tensor = torch.ones(64, 32).T
    operand = plan.operand(tensor)
    for _ in range(3):
        with plan.scope():
            plan.call(Tensor.add_, plan.dense(operand, written=True), 1)
    with PeakOfNewTensors() as binding:
        run = plan.bind([tensor], [])
    assert (tensor == 1).all()
    with PeakOfNewTensors() as running:
        run.execute()
    assert (binding.bytes, running.bytes) == (tensor.nbytes, 0)
    assert (tensor == 4).all()


def test_arithmetic_outside_a_call_is_refused(plan):
    operand = plan.operand(tensor := torch.ones(4))
    with pytest.raises(RuntimeError, match=r"compute new tensors in plan\.call"):
        plan.call(Tensor.copy_, operand, operand * 2)
    with pytest.raises(RuntimeError, match="only its own operands"):
        plan.call(Tensor.copy_, operand, tensor)
    with pytest.raises(TypeError, match="changes from step to step"):
        bool(plan.number())
    operand.mul_(2)
    with pytest.raises(RuntimeError, match=r"use plan\.call"):
        plan.bind([tensor], [])


def test_batches_keep_the_order_and_give_a_large_item_its_own():
    assert batches("abcde", [2, 2, 9, 1, 3], 4) == [["a", "b"], ["c"], ["d", "e"]]
