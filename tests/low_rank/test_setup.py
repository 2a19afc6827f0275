"""Switching the low-rank backward pass on and off."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn

import altopt
from tests.low_rank.models import both_ways, galore, language_model, loss_of, run, tokens
from tests.networks import movement, weights
from tests.training import assert_identical, relative_error


def attributes(model):
    hooks = [len(param._post_accumulate_grad_hooks or ()) for param in model.parameters()]
    return [(type(each), set(vars(each)), len(each._forward_hooks)) for each in model.modules()], hooks


def test_remove_leaves_the_model_as_it_was():
    model = language_model(tied=True)
    optimizer, before = galore(model), attributes(model)
    handle = altopt.low_rank_backward(model, optimizer)
    run(model, optimizer, 2, set_to_none=False)
    handle.remove()
    handle.remove()
    loss_of(model, tokens(0)).backward()
    assert attributes(model) == before
    assert {type(param.grad) for param in model.parameters()} == {torch.Tensor}
    altopt.low_rank_backward(model, optimizer).remove()


@pytest.mark.parametrize("earlier_steps", [0, 1])
@pytest.mark.parametrize("removed_after", ["forward", "backward"])
def test_removing_in_the_middle_of_a_step_loses_nothing(earlier_steps, removed_after):
    model = language_model()
    optimizer, before = galore(model), weights(model)
    with altopt.low_rank_backward(model, optimizer):
        run(model, optimizer, earlier_steps)
        loss = loss_of(model, tokens(earlier_steps))
        if removed_after == "backward":
            loss.backward()
    if removed_after == "forward":
        loss.backward()
    optimizer.step()
    expected = both_ways(lambda *pair: run(*pair, earlier_steps + 1))[1]
    assert relative_error(movement(weights(model), before), expected) < 1e-3


def test_the_model_saves_copies_and_generates_while_it_is_on(tmp_path):
    model = language_model(tied=True)
    optimizer, keys = galore(model), list(model.state_dict())
    with altopt.low_rank_backward(model, optimizer):
        run(model, optimizer, 2)
        loss_of(model, tokens(0)).backward()
        model.to("cpu").float().save_pretrained(tmp_path)
        assert list(model.state_dict()) == keys
        text = model.generate(tokens(0)[:1], max_new_tokens=3, do_sample=False)
        held = [param.grad.clone() for param in model.parameters()]
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        for twin in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert_identical(twin.generate(tokens(0)[:1], max_new_tokens=3, do_sample=False), text)
            loss_of(twin, tokens(0)).backward()
            assert {type(param.grad) for param in twin.parameters()} == {torch.Tensor}
        assert_identical([param.grad.clone() for param in model.parameters()], held)


def test_a_weight_that_is_frozen_later_rests():
    model = language_model()
    with altopt.low_rank_backward(model, optimizer := galore(model)):
        model.lm_head.weight.requires_grad_(False)
        assert [moved.any() for moved in run(model, optimizer, 2)[-2:]] == [True, False]


def test_a_layers_output_may_be_changed_in_place():
    def make_model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(61, 12), nn.ReLU(True), nn.Linear(12, 20), nn.ReLU(True), nn.Linear(20, 3))

    def train(model, optimizer):
        return run(model, optimizer, 4, loss=lambda model, ids: model(ids).square().mean())

    assert relative_error(*both_ways(train, make_model)) < 1e-3


@pytest.mark.parametrize(
    ("make_optimizer", "error", "message"),
    [
        (lambda model: galore(model, residual=True), ValueError, "residual=True needs the whole gradient"),
        (lambda model: altopt.AdamW8bit(model.parameters()), ValueError, "projects nothing"),
        (lambda model: torch.optim.AdamW(model.parameters()), TypeError, "GaLore or Muon classes, not AdamW"),
        (lambda model: galore(language_model()), ValueError, "is not one of this model's"),
    ],
)
def test_a_wrong_optimizer_is_refused_before_anything_changes(make_optimizer, error, message):
    model = language_model()
    before = attributes(model)
    with pytest.raises(error, match=message):
        altopt.low_rank_backward(model, make_optimizer(model))
    assert attributes(model) == before


METHODS = {
    "low_rank_backward": altopt.low_rank_backward,
    "step_in_backward": lambda model, optimizer: altopt.step_in_backward(optimizer),
    "VCAS": lambda model, optimizer: altopt.vcas.apply(model),
}


@pytest.mark.parametrize("other", METHODS)
@pytest.mark.parametrize("comes_first", [True, False])
def test_other_methods_of_the_backward_pass_are_refused_in_either_order(other, comes_first):
    model = language_model()
    first, second = ("low_rank_backward", other)[:: 1 if comes_first else -1]
    METHODS[first](model, optimizer := galore(model))
    with pytest.raises(ValueError, match=f"{second} (cannot be combined with {first}|is on already)"):
        METHODS[second](model, optimizer)


def test_the_residual_cannot_be_switched_on_later():
    model = language_model()
    with altopt.low_rank_backward(model, optimizer := galore(model)):
        optimizer.param_groups[1]["residual"] = True
        with pytest.raises(ValueError, match="changed while low_rank_backward was on"):
            run(model, optimizer, 1)


def test_parameters_that_are_replaced_later_are_noticed():
    model = language_model()
    with altopt.low_rank_backward(model, optimizer := galore(model)):
        model.lm_head.weight = optimizer.param_groups[-1]["params"][-1] = copy.deepcopy(model.lm_head.weight)
        with pytest.raises(RuntimeError, match="after sharding the model"):
            run(model, optimizer, 1)
