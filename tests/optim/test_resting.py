"""Steps in which some parameters have no gradient, as under LayerDrop, run the plan of the others too."""

import copy
import random
import sys
import warnings
from unittest import mock

import pytest
import torch
from torch import nn

import altopt
from altopt.muon import iteration
from altopt.optim.optimizer import RuleOptimizer
from tests.distributed.ranks import run_ranks
from tests.distributed.test_galore import sharded
from tests.optim.cases import CASES
from tests.optim.test_planned_step import BUILDS, counting_plans
from tests.training import (
    assert_identical,
    give_gradients,
    gradient,
    parameters,
    params_of,
    snapshot,
    through_a_file,
    train,
)
from tests.variants import on


def strided(**options):
    """Its kernels work on copies, so their records show no sign of whose they are."""
    params = [nn.Parameter(param.detach().T) for param in parameters((5, 6), (7, 4), (3, 9))]
    return altopt.ScaledSGD(
        [*zip(("lora_A", "lora_B"), parameters((2, 5), (6, 2)), strict=True), *zip("abc", params, strict=True)],
        0.1,
        **options,
    )


EVERY_KIND = CASES | {f"mixed {name}": build for name, build in BUILDS.items()} | {"strided": strided}
MANY = {
    "plain": lambda count: altopt.AdamW8bit(parameters(*[(8, 8)] * count)),
    "projected": lambda count: altopt.AdamW8bit([{"params": parameters(*[(8, 8)] * count), "rank": 2}]),
    "lora": lambda count: altopt.ScaledAdamW(parameters(*[(2, 8), (8, 2)] * (count // 2))),
    "muon": lambda count: altopt.Muon(parameters(*[(8, 8)] * count)),
}
each_of_many = pytest.mark.parametrize("build", MANY.values(), ids=MANY)


def drop_some(optimizer, step):
    give_gradients(optimizer, step)
    chance = random.Random(step)
    for param in params_of(optimizer):
        if (step and chance.random() < 0.3) or not param.requires_grad:
            param.grad = None


def run(optimizer, steps):
    for step in steps:
        drop_some(optimizer, step)
        optimizer.step()
    return snapshot(optimizer)


def with_a_plan_for_each_set():
    return mock.patch.object(RuleOptimizer, "_resting", return_value=[])


@pytest.mark.parametrize("build", EVERY_KIND.values(), ids=EVERY_KIND)
def test_the_result_is_that_of_a_plan_for_the_gradients_alone(build):
    torch.manual_seed(0)
    twin = copy.deepcopy(optimizer := build())
    with with_a_plan_for_each_set():
        expected = run(twin, range(9))
    with counting_plans() as plans, warnings.catch_warnings(action="error"):
        assert_identical(run(optimizer, range(9)), expected)
    assert plans.call_count == 1


@on("reference", "triton", "cuda")
@pytest.mark.parametrize("kind", ["mixed residual", "mixed scaled_adamw", "muon_8"])
def test_every_backend_leaves_resting_parameters_alone(variant, kind):
    twin = copy.deepcopy(optimizer := EVERY_KIND[kind](backend=variant.name, device=variant.device))
    with with_a_plan_for_each_set():
        expected = run(twin, range(4))
    with counting_plans() as plans:
        found = run(optimizer, range(4))
    torch.testing.assert_close(found["weights"], expected["weights"], rtol=0, atol=1e-6 * (kind == "muon_8"))
    assert_identical(found["state"], expected["state"])
    calls_the_oracle = variant.name == "reference" or (variant.name, kind) == ("cuda", "muon_8")
    assert plans.call_count == 1 or calls_the_oracle


def python_calls(function):
    calls = []
    sys.setprofile(lambda *_: calls.append(None))
    try:
        function()
    finally:
        sys.setprofile(None)
    return len(calls)


@each_of_many
def test_such_a_step_takes_few_calls_and_grows_linearly(build):
    def costs(count):
        train(optimizer := build(count), 2)
        steady = python_calls(optimizer.step)
        run(optimizer, range(1, 12))  # The counts of steps drift apart.
        drop_some(optimizer, 12)
        return steady, python_calls(optimizer.step)

    (steady, varying), (_, more) = costs(40), costs(160)
    assert varying < 3 * steady
    assert more < 4.2 * varying


@each_of_many
def test_a_resumed_run_is_planned_alike_and_continues_bit_for_bit(build):
    run(optimizer := build(12), range(4))
    twin = build(12)
    twin.load_state_dict(through_a_file(optimizer.state_dict()))
    for new, old in zip(params_of(twin), params_of(optimizer), strict=True):
        new.data.copy_(old)
    with counting_plans() as plans:
        assert_identical(run(twin, range(4, 9)), run(optimizer, range(4, 9)))
    assert plans.call_count == 1


def test_the_form_of_a_resting_gradient_is_remembered():
    optimizer = altopt.AdamW8bit(params := parameters(*[(4, 6)] * 4))
    with counting_plans() as plans:
        for active in ([0, 1], [1, 2], [2, 3], [0, 3], [1], [0, 1, 2, 3]):
            for index, param in enumerate(params):
                param.grad = torch.ones(6, 4).T if index in active else None
            optimizer.step()
    assert plans.call_count == 3  # One for each step in which a parameter has its first gradient.


def test_a_resting_parameter_that_could_not_step_is_no_obstacle():
    train(optimizer := altopt.AdamW8bit(params := parameters((4,), (5,))), 1)
    params[0].grad, params[0].data = None, params[0].data.double()
    optimizer.step()
    assert [optimizer.state[param]["step"] for param in params] == [1, 2]


def test_muon_does_not_iterate_on_a_batch_that_rests():
    with mock.patch.object(iteration, "orthogonalise", side_effect=iteration.orthogonalise) as iterations:
        train(optimizer := altopt.Muon(params := parameters((4, 6), (5, 5))), 1)
        params[0].grad = None
        optimizer.step()
    assert [call.args[0].shape[-1] for call in iterations.call_args_list] == [6, 5, 5]


def test_a_warning_names_only_parameters_that_stepped():
    train(optimizer := strided(), 1)
    *_, a, b, c = params_of(optimizer)
    for param in (a, b, c):
        param.grad = torch.full_like(param, torch.nan)
    with pytest.warns(altopt.AltoptWarning, match="'a'.*'b'.*'c'"):
        optimizer.step()
    b.grad = None
    with pytest.warns(altopt.AltoptWarning, match=r"of parameter 'a' \(shape \(6, 5\)\), parameter 'c'"):
        optimizer.step()


def test_the_oracle_steps_a_pair_that_lies_in_scratch_beside_one_that_rests():
    def moved(backend):
        copied = [nn.Parameter(param.detach().T) for param in parameters((5, 2), (2, 6))]
        optimizer = altopt.ScaledSGD([*parameters((2, 5), (6, 2)), *copied], 0.1, optimizer_reg=1.0, backend=backend)
        for resting in (0, 2):
            for param in params_of(optimizer):
                param.grad = torch.ones_like(param)
            for param in params_of(optimizer)[:resting]:
                param.grad = None
            optimizer.step()
        return params_of(optimizer)

    torch.testing.assert_close(moved("reference"), moved("cpp"))


def run_sharded(projects):
    def weights():
        params = [nn.Parameter(sharded(param.detach())) for param in parameters(*[(12, 8)] * 6)]
        groups = [{"params": params[:3], **({"rank": 2} if projects else {})}, {"params": params[3:]}]
        optimizer = altopt.AdamW8bit(groups, percentile_clipping=50)
        for step in range(5):
            for at, param in enumerate(params):
                param.grad = None if step and at % 4 == step % 4 else sharded(gradient(param.shape, step, at))
            optimizer.step()
        return [param.full_tensor().detach() for param in params]

    with counting_plans() as plans:
        found = weights()
    with with_a_plan_for_each_set():
        assert_identical(found, weights())
    return plans.call_count


def test_sharded_parameters_rest_unless_their_rule_reads_matrices():
    assert run_ranks(2, run_sharded, False) == [1, 1]
    assert min(run_ranks(2, run_sharded, True)) > 1


def test_projected_gradients_of_the_low_rank_pass_keep_their_plan_too():
    def trained():
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
        optimizer = altopt.AdamW8bit(altopt.galore_param_groups(model, rank=2, update_proj_gap=3))
        with altopt.low_rank_backward(model, optimizer):
            for step in range(8):
                kept = nn.Sequential(*(layer for at, layer in enumerate(model) if not step or at != step % 4))
                kept(torch.randn(5, 8)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        return snapshot(optimizer)

    with with_a_plan_for_each_set():
        expected = trained()
    with counting_plans() as plans:
        assert_identical(trained(), expected)
    assert plans.call_count == 1
