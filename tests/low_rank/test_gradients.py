"""What a loop may do with a projected `.grad`, and what a bad gradient leaves behind."""

import copy

import pytest
import torch
from torch import nn

import altopt
from tests.low_rank.models import Routed, both_ways, for_experts, galore, language_model, loss_of, run, tokens
from tests.networks import movement, weights
from tests.training import assert_finite, assert_identical, relative_error, snapshot, through_a_file


@pytest.fixture
def training():
    """A model with gradients, between refreshes."""
    model = language_model()
    optimizer = galore(model)
    with altopt.low_rank_backward(model, optimizer):
        run(model, optimizer, 1)
        loss_of(model, tokens(1)).backward()
        yield model, optimizer


def test_it_reads_as_the_ordinary_gradients_part_in_the_subspace(training):
    model, optimizer = training
    twin = copy.deepcopy(model)
    loss_of(twin, tokens(1)).backward()
    basis, grad = optimizer.state[model.lm_head.weight]["right_basis"], model.lm_head.weight.grad
    expected = twin.lm_head.weight.grad @ basis @ basis.T
    for read in (
        grad.clone(),
        grad + 0,
        grad.flatten().clone().view_as(grad),
        copy.deepcopy(grad),
        through_a_file(grad),
    ):
        torch.testing.assert_close(read, expected)
    for read in (torch.norm, torch.amax, lambda x: x.norm(1), lambda x: x.norm(dim=0), lambda x: x.data[3].sum()):
        torch.testing.assert_close(read(grad), read(expected))
    assert "(61, 24)" in repr(grad)


@pytest.mark.parametrize("foreach", [None, True, False])
@pytest.mark.parametrize("order", [2, "inf"])
def test_clipping_sees_and_scales_every_gradient(training, foreach, order):
    params = list(training[0].parameters())
    before = [param.grad.clone() for param in params]
    norm = nn.utils.clip_grad_norm_(params, 1e-3, order, foreach=foreach)
    torch.testing.assert_close(norm, nn.utils.get_total_norm(before, order))
    torch.testing.assert_close([param.grad * norm / 1e-3 for param in params], before, rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize(
    "edit",
    [
        lambda grad: grad.data.mul_(0.5),
        lambda grad: grad.div_(torch.tensor(4.0)),
        lambda grad: grad.add_(grad.clone(), alpha=2),
        lambda grad: grad.detach().zero_(),
    ],
)
def test_linear_edits_work(training, edit):
    grad = training[0].lm_head.weight.grad
    edit(expected := grad.clone())
    edit(grad)
    torch.testing.assert_close(grad.clone(), expected)


@pytest.mark.parametrize(
    "edit",
    [
        lambda weight: nn.utils.clip_grad_value_([weight], 0.1),
        lambda weight: weight.grad.mul_(torch.rand(weight.shape)),
        lambda weight: weight.grad[:5].zero_(),
        lambda weight: weight.grad.__setitem__(torch.tensor([1]), 0),
        lambda weight: weight.grad.view(-1).mul_(2),
        lambda weight: torch.mul(weight.detach(), 2, out=weight.grad),
    ],
)
def test_other_edits_are_refused_and_not_lost(training, edit):
    weight = training[0].lm_head.weight
    before = weight.grad.clone()
    with pytest.raises(RuntimeError, match="under low_rank_backward only its projection exists"):
        edit(weight)
    assert_identical(weight.grad.clone(), before)


def test_a_gradient_may_be_replaced_by_a_function_of_itself():
    def train(model, optimizer):
        def halve(*_):
            for param in model.parameters():
                param.grad = param.grad / 2

        optimizer.register_step_pre_hook(halve)
        return run(model, optimizer, 5)

    assert relative_error(*both_ways(train)) < 1e-3


def test_autograd_grad_returns_whole_gradients_and_accumulates_nothing(training):
    model, _ = training
    twin, before = copy.deepcopy(model), [param.grad.clone() for param in model.parameters()]
    for chosen in (slice(None), slice(-2, -1)):
        ours, expected = (
            torch.autograd.grad(loss_of(each, tokens(2)), [*each.parameters()][chosen]) for each in (model, twin)
        )
        torch.testing.assert_close(ours, expected)
    assert_identical([param.grad.clone() for param in model.parameters()], before)


def test_second_derivatives_are_refused(training):
    model, _ = training
    with pytest.raises(RuntimeError, match="create_graph=True"):
        torch.autograd.grad(loss_of(model, tokens(2)), model.model.layers[0].input_layernorm.weight, create_graph=True)


@pytest.mark.parametrize("overflows_at", [0, 1, 3])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_scaler_unscales_and_a_skipped_step_leaves_no_trace(overflows_at, set_to_none):
    def train(model, optimizer, scaler):
        before = weights(model)
        for step in range(5):
            for overflows in [True, False] if step == overflows_at and scaler.is_enabled() else [False]:
                saved = snapshot(optimizer)
                scaler.scale(loss_of(model, tokens(step + 9 * overflows))).backward()
                if overflows:  # In the projected gradients alone, and after a sound first pass.
                    model.lm_head.weight.grad.mul_(float("inf"))
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad(set_to_none)
                if overflows:
                    assert_identical(snapshot(optimizer), saved)
        return movement(weights(model), before)

    moved = []
    for scaler in (torch.amp.GradScaler("cpu"), torch.amp.GradScaler("cpu", enabled=False)):
        model = language_model()
        with altopt.low_rank_backward(model, optimizer := galore(model)):
            moved.append(train(model, optimizer, scaler))
    assert relative_error(*moved) < 1e-3


@pytest.mark.filterwarnings("ignore:.*not finite")
@pytest.mark.parametrize("useless", [0.0, float("nan"), float("inf")])
@pytest.mark.parametrize("earlier_steps", [0, 3])
def test_a_useless_gradient_postpones_the_refresh(useless, earlier_steps):
    def train(model, optimizer):
        run(model, optimizer, earlier_steps)
        old = optimizer.state[model.lm_head.weight].get("right_basis", torch.zeros(24, 4)).clone()
        run(model, optimizer, 1, loss=lambda model, ids: useless * loss_of(model, ids))
        assert_identical(optimizer.state[model.lm_head.weight]["right_basis"], old)
        assert_finite(optimizer)
        return run(model, optimizer, range(5, 7))

    assert relative_error(*both_ways(train)) < 1e-3


def test_a_first_micro_batch_of_zeros_does_not_lose_the_second():
    def train(model, optimizer):
        (0 * loss_of(model, tokens(7))).backward()
        return run(model, optimizer, 2)

    assert relative_error(*both_ways(train)) < 1e-3


@pytest.mark.parametrize("earlier_steps", [0, 2, 3])
def test_an_exception_in_the_backward_pass_leaves_the_run_as_it_was(earlier_steps):
    def train(model, optimizer):
        run(model, optimizer, earlier_steps)
        saved = snapshot(optimizer)
        hook = model.model.layers[1].input_layernorm.weight.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            loss_of(model, tokens(9)).backward()
        hook.remove()
        assert_identical(snapshot(optimizer), saved)
        optimizer.zero_grad()
        return run(model, optimizer, range(4, 7))

    assert relative_error(*both_ways(train)) < 1e-3


def test_a_weight_that_rests_is_refreshed_on_its_own_count():
    def train(model, optimizer):
        before = weights(model)
        for step, route in enumerate([[0], [0, 1], [1], [2, 0], [0, 1], [1, 2]]):
            model(step, route).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert model.experts[3].weight not in optimizer.state
        return movement(weights(model), before)

    assert relative_error(*both_ways(train, Routed, for_experts)) < 1e-3


def test_loading_other_bases_under_a_gradient_is_refused(training):
    model, optimizer = training
    saved = through_a_file(optimizer.state_dict())
    optimizer.load_state_dict(saved)
    optimizer.step()
    max(saved["state"].items())[1]["right_basis"].neg_()
    optimizer.load_state_dict(saved)
    before = weights(model)
    with pytest.raises(RuntimeError, match="was replaced after its gradient had been projected"):
        optimizer.step()
    assert_identical(weights(model), before)


@pytest.mark.parametrize("way", ["data", "hook", "sub_"])
def test_a_gradient_that_is_zeroed_in_any_way_moves_nothing(way):
    model = language_model()
    optimizer, weight = galore(model), model.model.layers[0].mlp.up_proj.weight
    optimizer.param_groups[1]["weight_decay"], before = 0.0, weight.detach().clone()
    with altopt.low_rank_backward(model, optimizer):
        if way == "hook":
            weight.register_hook(lambda grad: 0 * grad)
        loss_of(model, tokens(0)).backward()
        if way == "data":
            weight.grad.data = torch.zeros_like(weight)
        elif way == "sub_":
            size = weight.grad.norm()
            assert weight.grad.sub_(weight.grad.clone()).norm() < 1e-5 * size
            return
        optimizer.step()
    assert torch.equal(weight, before)


def test_it_converts_to_pythons_and_numpys_values():
    model = language_model()
    with altopt.low_rank_backward(model, galore(model)):
        loss_of(model, tokens(0)).backward()
        grad = model.lm_head.weight.grad
        assert grad.detach().cpu().numpy().tolist() == grad.tolist() == grad.clone().tolist()
        assert f"{grad[1, 2]:.5f}" == f"{grad.clone()[1, 2]:.5f}"
        with pytest.raises(RuntimeError, match="share_memory_"):
            model.share_memory()
        expected = grad.clone()
        torch.testing.assert_close(model.bfloat16().lm_head.weight.grad, expected.bfloat16())


@pytest.mark.parametrize("hooked", [False, True])
def test_a_compiled_backward_pass_to_named_inputs_reaches_the_projected_weights(hooked):
    def norms(model, _):
        if hooked:
            model.experts[0].weight.register_hook(lambda grad: 2 * grad)
        compiled, x = torch.compile(model.experts[0], backend="aot_eager"), torch.ones(1, 12)
        compiled(model.stem(x[:, :6])).square().sum().backward(inputs=list(model.parameters()))
        return model.experts[0].weight.grad.norm()

    torch.compiler.reset()
    torch.testing.assert_close(*both_ways(norms, Routed, for_experts))
