"""An optimizer keeps the plan of its last step. Whatever changes, it must step as a new one would."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import altopt
from altopt.optim.optimizer import RuleOptimizer
from altopt.optim.planned_step import PlannedStep
from tests.lora.oracle import make_pair
from tests.optim.cases import each_optimizer
from tests.training import assert_identical, give_gradients, parameters, params_of, snapshot, train
from tests.variants import each_backend, on


def lora(cls):
    def build(backend="cpp", device="cpu"):
        plain, frozen = make_pair(3, 9, 8, dtype=torch.bfloat16, device=device), make_pair(2, 6, 6, device=device)
        packed = make_pair(2, 5, 4, experts=(2,), device=device)
        frozen[0].requires_grad_(False)
        pairs = list(enumerate((plain, frozen, packed)))
        a, b = ([(f"{i}.lora_{'AB'[side]}", pair[side]) for i, pair in pairs] for side in (0, 1))
        bias = ("bias", nn.Parameter(torch.ones(5, device=device)))
        return cls([{"params": b, "lr_ratio": 2}, {"params": [bias, *a]}], 0.01, weight_decay=0.1, backend=backend)

    return build


def galore(**keys):
    def build(backend="cpp", device="cpu"):
        halves = parameters((48, 24), (9, 40), dtype=torch.bfloat16, device=device)
        wide, experts, vector, bias = parameters((20, 48), (2, 12, 20), (7,), (5,), device=device)
        projected = {"params": [halves[0], wide, experts, vector], "rank": 8, "scale": 0.25, **keys}
        groups = [projected, {"params": [bias, halves[1]]}]
        return altopt.AdamW8bit(groups, 0.01, weight_decay=0.1, min_8bit_size=100, backend=backend)

    return build


BUILDS = {
    "scaled_adamw": lora(altopt.ScaledAdamW),
    "scaled_sgd": lora(altopt.ScaledSGD),
    "lora_adamw": lora(altopt.lora.AdamW),
    "galore": galore(),
    "residual": galore(residual=True),
    "unlimited residual": galore(residual=True, residual_limiter=False),
}
each_build = pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)


def new_gradients(optimizer):
    for param in params_of(optimizer):
        param.grad = torch.randn_like(param) if param.requires_grad else None


def steady(optimizer):
    for _ in range(2):
        new_gradients(optimizer)
        optimizer.step()
    new_gradients(optimizer)
    return optimizer


def counting_plans():
    return mock.patch.object(PlannedStep, "__init__", autospec=True, side_effect=PlannedStep.__init__)


def always_planning():
    kept_plan = RuleOptimizer._kept_plan
    return mock.patch.object(RuleOptimizer, "_kept_plan", lambda self, _, *rest: kept_plan(self, object(), *rest))


def step_beside_a_copy(optimizer):
    """Returns whether the optimizer reused its plan. A copy has none to reuse."""
    other = copy.deepcopy(optimizer)
    for ours, theirs in zip(params_of(optimizer), params_of(other), strict=True):
        theirs.grad = ours.grad
    other.step()
    with counting_plans() as plans:
        optimizer.step()
    assert_identical(snapshot(optimizer), snapshot(other))
    return not plans.called


@each_backend
@each_build
def test_a_steady_step_reuses_its_plan_and_follows_the_schedule(variant, build):
    optimizer = steady(build(variant.name, variant.device))
    optimizer.param_groups[0].update(lr=0.03, betas=(0.5, 0.9), eps=0.1, weight_decay=0.5)
    optimizer.param_groups[0]["scale" if "rank" in optimizer.param_groups[0] else "lr_ratio"] = 0.7
    versions = [param._version for param in params_of(optimizer)]
    assert step_beside_a_copy(optimizer)
    for param, version in zip(params_of(optimizer), versions, strict=True):
        assert (param._version > version) == param.requires_grad


@each_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_run_is_the_same_with_and_without_kept_plans(build, dtype):
    def run():
        optimizer = build(dtype)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(step - 1, 0) / 8)
        for step in range(8):
            give_gradients(optimizer, step)
            optimizer.step()
            schedule.step()
        return snapshot(optimizer)

    with always_planning():
        expected = run()
    assert_identical(run(), expected)


@pytest.mark.parametrize("keys", [{}, {"proj_type": "full"}, {"percentile_clipping": 5}, {"residual": True}])
def test_one_plan_serves_every_step_and_refresh(keys):
    optimizer = steady(galore(update_proj_gap=3, **keys)())
    assert all(step_beside_a_copy(optimizer) for _ in range(6))


def test_steps_during_backward_reuse_their_plans():
    ours, theirs = galore()(), galore()()
    with altopt.step_in_backward(ours), counting_plans() as plans:
        for step in range(4):
            give_gradients(theirs, step)
            torch.autograd.backward(params_of(ours), [param.grad for param in params_of(theirs)])
    train(theirs, 4)
    assert plans.call_count == len(params_of(ours))
    assert_identical(snapshot(ours), snapshot(theirs))


def test_what_a_subclass_adds_runs_in_every_step():
    class WarmingUp(altopt.AdamW8bit):
        taken = 0

        def step(self, closure=None):
            self.taken += 1
            self.param_groups[0]["lr"] = 0.01 * self.taken / 8
            return super().step(closure)

    scheduled = altopt.AdamW8bit(parameters((70, 70)))
    for step in range(8):
        scheduled.param_groups[0]["lr"] = 0.01 * (step + 1) / 8
        with always_planning():
            train(scheduled, [step])
    train(warming := WarmingUp(parameters((70, 70))), 8)
    assert_identical(params_of(warming), params_of(scheduled))


def first(optimizer):
    return optimizer.param_groups[0]["params"][0]


def replace_parameter(optimizer):
    old, new = first(optimizer), nn.Parameter(first(optimizer).detach() + 1)
    new.grad, optimizer.param_groups[0]["params"][0] = old.grad, new
    optimizer.state[new] = optimizer.state.pop(old)


def widen(optimizer):
    param = first(optimizer)
    grad, param.grad, param.data = param.grad.float(), None, param.data.float()
    param.grad = grad


def copy_state(optimizer):
    state = optimizer.state[first(optimizer)]
    state.update(copy.deepcopy(state))


def misalign(optimizer):
    grad = first(optimizer).grad
    first(optimizer).grad = grad.new_empty(grad.numel() + 1)[1:].view_as(grad).copy_(grad)


CHANGES = {
    "nothing": lambda optimizer: None,
    "damping": lambda optimizer: setattr(optimizer, "reg", 0.5),
    "rounding": lambda optimizer: optimizer.param_groups[0].update(stochastic_rounding=False),
    "bias correction": lambda optimizer: optimizer.param_groups[0].update(
        correct_bias="rank" not in optimizer.param_groups[0]
    ),
    "storage": lambda optimizer: setattr(first(optimizer), "data", first(optimizer).data + 1),
    "parameter": replace_parameter,
    "dtype": widen,
    "strided gradient": lambda optimizer: setattr(first(optimizer), "grad", first(optimizer).grad.T.contiguous().T),
    "misaligned gradient": misalign,
    "missing gradient": lambda optimizer: setattr(first(optimizer), "grad", None),
    "thawed partner": lambda optimizer: [param.requires_grad_() for param in params_of(optimizer)],
    "loaded state": lambda optimizer: optimizer.load_state_dict(optimizer.state_dict()),
    "copied state": copy_state,
    "cleared state": lambda optimizer: optimizer.state.clear(),
    "step count": lambda optimizer: optimizer.state[first(optimizer)].update(step=40),
}


@each_build
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_between_steps_is_noticed(build, change):
    optimizer = steady(build())
    change(optimizer)
    for _ in range(3):
        step_beside_a_copy(optimizer)


def test_a_damping_that_changes_in_place_is_noticed():
    optimizer = BUILDS["scaled_adamw"]()
    optimizer.reg = torch.tensor(1e-3)
    steady(optimizer).reg.fill_(0.5)
    assert not step_beside_a_copy(optimizer)


def test_gradients_that_were_one_tensor_may_part():
    params = parameters((5, 5), (5, 5))
    optimizer = altopt.AdamW8bit(params)
    for _ in range(3):
        params[0].grad = params[1].grad = torch.randn(5, 5)
        optimizer.step()
    new_gradients(optimizer)
    step_beside_a_copy(optimizer)


@pytest.mark.parametrize("build", [BUILDS["scaled_adamw"], BUILDS["galore"]])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda optimizer: setattr(first(optimizer), "grad", first(optimizer).grad.to_sparse()), "sparse"),
        (lambda optimizer: optimizer.state[first(optimizer)]["exp_avg"].resize_(2), "shape"),
        (lambda optimizer: first(optimizer).grad.untyped_storage().resize_(0), "no memory"),
        (lambda optimizer: optimizer.param_groups[1].update(lr=float("inf")), "lr"),
    ],
)
def test_the_checks_still_hold(build, spoil, cause):
    optimizer = steady(build())
    spoil(optimizer)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=cause):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


@each_build
def test_a_warning_still_names_the_parameter(build):
    optimizer = steady(build())
    optimizer.param_groups[1]["params"][0].grad[2] = torch.inf
    with pytest.warns(altopt.AltoptWarning, match=r"gradient of parameter ('bias'|4) \(shape \(5,\)\) has"):
        assert step_beside_a_copy(optimizer)


@each_build
def test_no_tensor_is_kept_alive(build):
    optimizer = steady(build())
    optimizer.step()
    state = [value for value in optimizer.state[first(optimizer)].values() if torch.is_tensor(value)]
    watched = [weakref.ref(tensor) for tensor in (first(optimizer), first(optimizer).grad, *state)]
    del state
    replace_parameter(optimizer)
    optimizer.zero_grad()
    optimizer.state.clear()
    gc.collect()
    assert not any(each() is not None for each in watched)


def test_a_plan_shares_its_working_memory_between_weights():
    def allocated(count):
        optimizer = altopt.AdamW8bit([{"params": parameters(*[(1024, 128)] * count), "rank": 64, "residual": True}])
        train(optimizer, 2)
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run, counting_plans() as plans:
            optimizer.step()
        assert not plans.called
        return sum(max(event.self_cpu_memory_usage, 0) for event in run.events())

    assert 2 * 1024 * 64 * 4 <= allocated(1) <= allocated(6) < 1.01 * allocated(1)


@on("cpp", "triton", "cuda")
@each_build
def test_a_step_is_the_same_in_inference_mode(variant, build):
    def run(mode):
        torch.manual_seed(0)
        optimizer = build(variant.name, variant.device)
        for _ in range(4):
            new_gradients(optimizer)
            last = optimizer.param_groups[1]["params"][1]
            last.grad = last.grad.mT.contiguous().mT
            with mode():
                optimizer.step()
        return snapshot(optimizer)

    assert_identical(run(torch.inference_mode), run(torch.no_grad))


@pytest.mark.parametrize("cls", [altopt.ScaledSGD, altopt.lora.SGD])
def test_state_without_tensors_may_be_cleared(cls):
    optimizer = steady(cls(list(zip(("x.lora_A", "x.lora_B"), make_pair(3, 9, 8), strict=True)), 0.01))
    optimizer.state.clear()
    assert [step_beside_a_copy(optimizer) for _ in range(3)] == [False, True, True]
