"""Costs that must not outgrow the job. They are counted, not timed."""

import sys
from unittest import mock

import pytest
import torch

import altopt
from altopt.kernels.plan import Plan
from altopt.optim import planned_step
from altopt.optim.state import fields_of
from tests.memory import PeakOfNewTensors
from tests.training import parameters, train
from tests.variants import on

SHAPE = (4096, 512)
WEIGHTS = 4096 * 512


def state_bytes(optimizer):
    return sum(value.nbytes for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value))


def of_format_1(state):
    return state | {"param_groups": [group | {"format_version": 1} for group in state["param_groups"]]}


@pytest.mark.parametrize("target", [altopt.AdamW8bit, altopt.GaLoreAdamW])
@pytest.mark.parametrize("source", ["8 bits", "32 bits", "format 1", "torch", "bitsandbytes"])
def test_loading_takes_at_most_four_bytes_a_weight_beyond_the_two_states(source, target):
    classes = {"32 bits": altopt.GaLoreAdamW, "torch": torch.optim.AdamW}
    if source == "bitsandbytes":
        classes[source] = pytest.importorskip("bitsandbytes").optim.AdamW8bit
    old, new = classes.get(source, altopt.AdamW8bit)(parameters(SHAPE)), target(parameters(SHAPE))
    train(old, 1)
    state = of_format_1(old.state_dict()) if source == "format 1" else old.state_dict()
    with PeakOfNewTensors() as peak:
        altopt.load_foreign_state(new, state) if source in ("torch", "bitsandbytes") else new.load_state_dict(state)
    assert 2 * WEIGHTS <= state_bytes(new) <= peak.bytes <= state_bytes(new) + 4 * WEIGHTS


def python_lines(function):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize(
    "build",
    [
        lambda count: altopt.AdamW8bit([{"params": parameters(*[(16, 12)] * count), "rank": 4, "residual": True}]),
        lambda count: altopt.ScaledAdamW(parameters(*[(4, 12), (12, 4)] * count), state_bits=8),
    ],
    ids=["residual", "pairs"],
)
def test_planning_is_linear_in_the_tensors(build):
    def cost(count):
        train(optimizer := build(count), 1)
        optimizer._planned.clear()
        return python_lines(optimizer.step)

    assert cost(160) < 8.5 * cost(20)


@on("cuda")
@pytest.mark.parametrize("residual", [False, True])
def test_a_galore_step_of_llama_7b_on_cuda_has_at_most_1000_launches(variant, residual):
    """The weights are never touched, so they take no memory."""
    shapes = [*[(4096, 4096)] * 4, (11008, 4096), (11008, 4096), (4096, 11008)] * 32
    memory = torch.empty(11008 * 4096, dtype=torch.bfloat16)
    params = [torch.nn.Parameter(memory[: height * width].view(height, width)) for height, width in shapes]
    optimizer = altopt.AdamW8bit([{"params": params, "rank": 128, "residual": residual}], backend="cuda")
    for param in params:
        param.grad = param.detach()
    slots = optimizer.slots()
    layouts = {slot.position: optimizer.layout_of(slot) for slot in slots}
    for slot in slots:
        fields = fields_of(layouts[slot.position])
        state = {key: torch.empty(field.shape, dtype=field.dtype) for key, field in fields.items()}
        optimizer.state[slot.param] = state | {"step": 1, "waiting_count": 0}
    with (
        mock.patch.object(planned_step, "sharing_memory", return_value={}),
        mock.patch.object(planned_step, "select_backend", return_value=variant.backend),
        mock.patch.object(torch.Tensor, "is_cpu", False),
    ):
        units, forms = optimizer._units(slots), [planned_step.GradientForm.of(slot.grad, False) for slot in slots]
        (plan,) = planned_step.PlannedStep(optimizer, slots, None, units, layouts, forms, "cuda")._plans
    assert 3 * 224 <= len(plan._actions) <= 1000


@pytest.mark.parametrize("keys", [{}, {"rank": 64}, {"rank": 64, "residual": True}], ids=str)
def test_moments_that_are_paged_out_go_through_small_copies_to_the_same_result(keys):
    """A CPU has nowhere to page to, so the plan is told that its codes are elsewhere."""
    is_dense = Plan.is_dense
    paged, plain = (altopt.AdamW8bit([{"params": parameters((2100, 130)), **keys}]) for _ in range(2))
    with mock.patch.object(Plan, "is_dense", lambda plan, each: each.dtype is not torch.uint8 and is_dense(plan, each)):
        moved = train(paged, 3)
    assert torch.equal(moved[0], train(plain, 3)[0])
    assert len(paged._planned[0]._plans[0]._actions) > len(plain._planned[0]._plans[0]._actions) + 8
