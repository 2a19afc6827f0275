"""What the methods choose from a model, and what a checkpoint keeps of it.

`python -m tests.local.test_defaults` stores runs with no settings, if the state's format has none yet. Never rewrite
those of a released format.
"""

import ast
import copy
import dataclasses
import pickle
import re
from pathlib import Path

import pytest
import torch
from torch import nn

from altopt import ForwardForward, SyntheticGradients
from altopt.cli.tiny_model import TinyModel
from tests.local.models import LENGTH, WIDTH, assert_same_state, changed, counting, hugging_face, nano, weights

FOLDER = Path(__file__).parent / "checkpoints"
each_class = pytest.mark.parametrize("kind", [ForwardForward, SyntheticGradients])


def classifier():
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3))


def small_embeddings():
    return hugging_face("llama", initializer_range=0.02)


def pretrained(model=None):
    """One direction stands out in its last block, as after training."""
    model = model or nano()
    for param in model.h[-1].mlp.parameters():
        param.data += 0.3 * torch.randn(len(param), 1) * torch.randn(param.shape[1])
    return model


def large_head():
    return TinyModel(260, LENGTH, 4, 4, heads=1)


def rates_of(method):
    return [optimizer.param_groups[0]["lr"] for optimizer in method.optimizers]


@pytest.mark.parametrize(
    ("build", "given", "expected"),
    [
        (classifier, {}, ("auto", False, 1e-3, 1e-3)),
        (classifier, {"learning_rate": 0.02}, ("auto", False, 0.02, 0.02)),
        (nano, {}, ("auto", True, 0.1 / WIDTH, 1.5 / WIDTH)),
        (nano, {"threshold": 2}, (2.0, False, 0.006 / WIDTH, 1.5 / WIDTH)),
        (nano, {"centered": False, "learning_rate": 0, "head_learning_rate": 0}, ("auto", False, 0, 0)),
        (small_embeddings, {}, ("auto", True, 0.006 / WIDTH, 1.5 / WIDTH)),
        (pretrained, {}, ("auto", True, 0.0009 / WIDTH, 0.3 / WIDTH)),
    ],
)
def test_forward_forward_chooses_what_is_not_given(build, given, expected):
    method = ForwardForward(build(), given)
    rates = rates_of(method)
    assert (method.config.threshold, method.config.centered, rates[0], rates[-1]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("build", "given", "expected"),
    [
        (classifier, {}, ("label", 1, 1, 1e-3, 3e-3)),
        (nano, {}, ("head", 1, 1, 0.5 / WIDTH, 1e-4)),
        (nano, {"synthesizer": "mlp"}, ("mlp", 1, 0.01, 0.5 / WIDTH, 1e-3)),
        (small_embeddings, {}, ("head", 1, 1, 0.15 / WIDTH, 1e-4)),
        (pretrained, {}, ("head", 1, 0.003, 0.3 / WIDTH, 1e-4)),
        (pretrained, {"prediction_rate_scale": 0, "main_learning_rate": 1e-5}, ("head", 1, 0, 1e-5, 1e-4)),
        (large_head, {}, ("head", 2, 1, 0.5 / 4, 1e-4)),
        (large_head, {"blocks_per_stage": 1}, ("head", 1, 1, 0.5 / 4, 1e-4)),
        (large_head, {"synthesizer": "head"}, ("head", 1, 1, 0.5 / 4, 1e-4)),
    ],
)
def test_synthetic_gradients_choose_what_is_not_given(build, given, expected):
    method = SyntheticGradients(model := build(), given)
    config, rates = method.config, rates_of(method)
    found = config.synthesizer, config.blocks_per_stage, config.prediction_rate_scale, rates[0], rates[-1]
    assert found == pytest.approx(expected)
    assert SyntheticGradients(model, dataclasses.asdict(config)).config == config


@pytest.mark.parametrize("initialise", [nn.init.zeros_, nn.init.uniform_, nn.init.orthogonal_, nn.init.eye_])
def test_no_way_to_initialise_a_model_looks_like_training(initialise):
    model = nano()
    for param in (model.lm_head.weight, *model.h[-1].mlp.parameters()):
        initialise(param)
    assert SyntheticGradients(model).config.prediction_rate_scale == 1


def test_a_model_learns_with_no_settings_and_then_counts_as_pretrained():
    method = SyntheticGradients(model := nano(2, width=32))
    losses = [method.step({"input_ids": counting(step)["input_ids"] % 3}) for step in range(20)]
    assert losses[-1] < 0.2 * losses[0]
    assert SyntheticGradients(model).config.prediction_rate_scale == 0.003


@each_class
def test_weights_that_arrive_before_the_first_step_decide_the_rates(kind):
    late, scheduled, expected = kind(nano()), kind(nano()), kind(pretrained())
    rates_of(scheduled)
    for method in (late, scheduled):
        method.model.load_state_dict(expected.model.state_dict())
    with pytest.raises(ValueError, match="weights have changed since the method chose its rates"):
        scheduled.step(counting())
    assert not changed(scheduled.model, weights(expected.model))
    late.step(counting()), expected.step(counting())
    assert late.config == expected.config
    assert not changed(late.model, weights(expected.model))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"threshold": 2}, r"threshold 2 is far from this model's goodness, about 0\.000"),
        ({"threshold": 1e-6}, "threshold 1e-06 is far"),
        ({"learning_rate": 1e-2}, "learning_rate of 0.01, .* would wipe out this model's embeddings"),
    ],
)
def test_a_setting_that_would_wipe_out_the_activations_is_refused_unless_the_run_is_under_way(given, message):
    method = ForwardForward(model := small_embeddings(), given)
    before, state = weights(model), copy.deepcopy(method.state_dict())
    with pytest.raises(ValueError, match=message):
        method.step(counting())
    assert not changed(model, before)
    assert_same_state(method.state_dict(), state)
    method.load_state_dict(state | {"steps": 1})
    method.step(counting())
    assert changed(model, before)


@each_class
@pytest.mark.parametrize("steps", [0, 2])
def test_a_run_from_scratch_resumes_as_one_though_its_weights_now_look_pretrained(kind, steps):
    whole = kind(nano(2))
    whole.load_state_dict(whole.state_dict())
    pretrained(whole.model)
    for step in range(steps):
        whole.step(counting(step))
    resumed = kind(copy.deepcopy(whole.model))
    assert rates_of(resumed) != rates_of(whole)
    resumed.load_state_dict(copy.deepcopy(whole.state_dict()))
    whole.step(counting()), resumed.step(counting())
    assert_same_state(resumed.state_dict(), whole.state_dict())
    assert not changed(resumed.model, weights(whole.model))


def test_a_given_value_outlasts_a_load():
    method = SyntheticGradients(nano(), {"prediction_rate_scale": 0.5})
    method.load_state_dict(SyntheticGradients(nano()).state_dict())
    assert method.config.prediction_rate_scale == 0.5


STORED = {
    "forward-forward/classifier": (ForwardForward, classifier),
    "forward-forward/text": (ForwardForward, lambda: nano(1, width=4)),
    "synthetic/classifier": (SyntheticGradients, classifier),
    "synthetic/text": (SyntheticGradients, lambda: nano(2, width=4)),
    "synthetic/large-head": (SyntheticGradients, large_head),
}


def two_steps(method):
    """How the model moved, and the last metrics."""
    before = nn.utils.parameters_to_vector(method.model.parameters()).detach()
    for step in range(method.steps, method.steps + 2):
        if isinstance(method.model, nn.Sequential):
            method.step((step + torch.arange(36.0)).sin().view(6, 6), torch.arange(6) % 3)
        else:
            method.step(counting(step))
    return nn.utils.parameters_to_vector(method.model.parameters()).detach() - before, method.metrics


def stored(version, name):
    return torch.load(FOLDER / f"format-{version}.pt", weights_only=True)[name]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", STORED)
def test_a_run_with_no_settings_resumes_as_what_it_was(version, name):
    (kind, build), run = STORED[name], stored(version, name)
    two_steps(first := kind(build()))
    held = first.optimizers if name != "synthetic/large-head" else None
    first.load_state_dict(run["method"])
    assert held in (None, first.optimizers)
    second = kind(build())
    second.load_state_dict(copy.deepcopy(first.state_dict()))  # It is saved again, in today's format.
    for method in (first, second):
        method.model.load_state_dict(run["model"])
        moved, metrics = two_steps(method)
        assert (moved - run["moved"]).norm() < 2e-3 * run["moved"].norm()
        assert metrics == pytest.approx(run["metrics"], abs=1e-4)


def test_other_stages_are_refused_once_a_scheduler_may_hold_the_optimizers():
    method, state = SyntheticGradients(large_head()), stored(1, "synthetic/large-head")["method"]
    held, before = method.optimizers, copy.deepcopy(method.state_dict())
    with pytest.raises(ValueError, match=r"before reading method\.optimizers, or give blocks_per_stage=1"):
        method.load_state_dict(state)
    assert method.optimizers == held
    assert_same_state(method.state_dict(), before)
    method = SyntheticGradients(large_head(), {"blocks_per_stage": 1})
    held = method.optimizers
    method.load_state_dict(state)
    assert (method.optimizers, method.config.synthesizer) == (held, "mlp")


@pytest.mark.parametrize("name", ["forward-forward/classifier", "synthetic/classifier"])
def test_a_scheduler_never_brings_back_other_rates_than_the_runs(name):
    (kind, build), state = STORED[name], stored(1, name)["method"]

    def scheduled(method):
        return [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0) for optimizer in method.optimizers]

    scheduled(early := kind(build()))
    before = copy.deepcopy(early.state_dict())
    with pytest.raises(ValueError, match="before making the schedulers, or give") as refusal:
        early.load_state_dict(state)
    assert_same_state(early.state_dict(), before)
    advised = kind(build(), ast.literal_eval(re.search("{.*}", str(refusal.value))[0]))
    schedulers = scheduled(advised)
    advised.load_state_dict(state)
    assert [each.base_lrs[0] for each in schedulers] == [each["param_groups"][0]["lr"] for each in state["optimizers"]]


@each_class
@pytest.mark.parametrize("steps", [0, 3])
def test_a_pickle_of_the_release_continues(kind, steps):
    """Release 0.1.0 pickled the method after so many steps, and stored the weights of three steps later."""
    run = torch.load(FOLDER / "format-2-pickles.pt", weights_only=False)[f"{kind.__name__} after {steps}"]
    method = pickle.loads(run["pickle"])
    method.load_state_dict(copy.deepcopy(method.state_dict()))
    for _ in range(3):
        (method := pickle.loads(pickle.dumps(method))).step(*run["batch"])
    torch.testing.assert_close(method.model.state_dict(), run["later"], rtol=0, atol=1e-6)


def test_the_rate_that_is_chosen_may_also_be_given():
    model = hugging_face("llama", initializer_range=1e-4)
    given = ForwardForward(model, {"learning_rate": ForwardForward(model).config.learning_rate})
    before = weights(model)
    given.step(counting())
    assert changed(model, before)


def store_runs():
    torch.manual_seed(0)
    runs = {}
    for name, (kind, build) in STORED.items():
        two_steps(method := kind(build()))
        runs[name] = copy.deepcopy({"model": method.model.state_dict(), "method": method.state_dict()})
        runs[name]["moved"], runs[name]["metrics"] = two_steps(method)
    with (FOLDER / f"format-{method.state_dict()['format_version']}.pt").open("xb") as file:
        torch.save(runs, file)


if __name__ == "__main__":
    store_runs()
