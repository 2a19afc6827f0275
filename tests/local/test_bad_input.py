import copy

import pytest
import torch

import altopt
from tests.local.models import (
    LAYOUTS,
    LENGTH,
    VOCABULARY,
    assert_same_state,
    both_methods,
    changed,
    counting,
    each_layout,
    each_method,
    make,
    nano,
    weights,
)

IDS = counting()["input_ids"]


def assert_finite(method):
    tensors = [*method.model.parameters(), *method.state_dict()["tensors"].values()]
    for optimizer in method.optimizers:
        tensors += [value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]
    assert all(tensor.isfinite().all() for tensor in tensors)


def test_numbers_may_be_strings_and_reach_the_optimizers():
    config = {"threshold": "2.5", "learning_rate": "1e-3", "head_learning_rate": "2e-3", "weight_decay": "0.5"}
    method = altopt.ForwardForward(nano(2), config)
    groups = [optimizer.param_groups[0] for optimizer in method.optimizers]
    assert [(group["lr"], group["weight_decay"]) for group in groups] == [(1e-3, 0.5), (1e-3, 0.5), (2e-3, 0.5)]
    assert method.config.threshold == 2.5
    config = {"main_learning_rate": "1e-3", "synth_learning_rate": "3e-3", "warmup_steps": "1e2"}
    method = altopt.SyntheticGradients(nano(2), config)
    assert [optimizer.param_groups[0]["lr"] for optimizer in method.optimizers] == [1e-3, 1e-3, 1e-3, 3e-3]
    assert method.config.warmup_steps == 100


@pytest.mark.parametrize(
    ("kind", "config", "message"),
    [
        ("forward-forward", {"treshold": 2}, "unknown config key 'treshold'; did you mean 'threshold'"),
        ("forward-forward", {"synthesizer": "mlp"}, "unknown config key 'synthesizer'; the keys are .*threshold"),
        ("forward-forward", {"learning_rate": "fast"}, "learning_rate must be a finite number.*'fast'"),
        ("forward-forward", {"weight_decay": None}, "weight_decay must be a finite number"),
        ("forward-forward", {"threshold": "automatic"}, "threshold, unless it is 'auto', must be"),
        ("forward-forward", {"threshold": 0}, "must be above 0"),
        ("forward-forward", {"head_learning_rate": "nan"}, "head_learning_rate"),
        ("forward-forward", {"centered": "no"}, "centered must be one of True, False"),
        ("mlp", {"main_learning_rate": -1e-3}, "main_learning_rate"),
        ("mlp", {"synth_learning_rate": True}, "synth_learning_rate"),
        ("mlp", {"warmup_steps": "2.5"}, "warmup_steps must be an integer"),
        ("mlp", {"synthesizer": "linear"}, "synthesizer must be one of 'mlp', 'label', 'head'"),
        ("mlp", {"optimizer": "sgd"}, "optimizer must be one of"),
        ("mlp", {"backend": "tpu"}, "backend must be one of"),
        ("mlp", {"max_grad_norm": 0}, "max_grad_norm"),
    ],
)
def test_a_bad_config_is_refused_with_the_cause(kind, config, message):
    with pytest.raises(ValueError, match=message):
        make(kind, nano(), **config)


def test_arguments_of_the_wrong_type_are_refused():
    with pytest.raises(TypeError, match="config must be a mapping"):
        altopt.ForwardForward(nano(), 1e-3)
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        altopt.SyntheticGradients(nano().parameters())


@pytest.mark.parametrize(
    ("batch", "labels", "message"),
    [
        (IDS, IDS, "must be a mapping"),
        ({"ids": IDS}, IDS, "no 'input_ids'"),
        ({"input_ids": IDS, "position_ids": IDS}, IDS, "position_ids"),
        ({"input_ids": IDS.float()}, IDS, "input_ids must be a tensor of integers"),
        ({"input_ids": IDS[0]}, IDS[0], "must have the shape"),
        ({"input_ids": IDS[:0]}, IDS[:0], "a row or more"),
        ({"input_ids": IDS[:, :1]}, IDS[:, :1], "1 tokens is too short"),
        ({"input_ids": IDS + VOCABULARY}, IDS, "input_ids must lie in the model's vocabulary"),
        ({"input_ids": IDS, "attention_mask": IDS[:, 1:]}, IDS, "attention_mask must be a tensor of the shape"),
        ({"input_ids": IDS, "attention_mask": IDS}, IDS, "only 0 and 1"),
        ({"input_ids": IDS}, IDS[:, 1:], "labels must be a tensor of the shape"),
        ({"input_ids": IDS}, IDS.tolist(), "labels must be a tensor of integers"),
        ({"input_ids": IDS}, torch.full_like(IDS, -1), "labels other than -100 must lie"),
        ({"input_ids": IDS, "labels": torch.full_like(IDS, VOCABULARY)}, None, "labels other than -100 must lie"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@both_methods
def test_a_bad_batch_is_refused_before_any_change(kind, batch, labels, message):
    method = make(kind, nano())
    before, state = weights(method.model), copy.deepcopy(method.state_dict())
    with pytest.raises((TypeError, ValueError), match=message):
        method.step(batch, labels)
    assert not changed(method.model, before)
    assert_same_state(method.state_dict(), state)


@each_layout
@both_methods
def test_two_tokens_are_enough_and_one_past_the_context_is_too_long(kind, layout):
    method = make(kind, LAYOUTS[layout]())
    assert method.step({"input_ids": IDS[:1, :2].int()}) > 0
    with pytest.raises(ValueError, match=f"{LENGTH + 1} tokens is too long: the model takes {LENGTH}"):
        method.step({"input_ids": torch.zeros(1, LENGTH + 1, dtype=torch.long)})


@each_method
@pytest.mark.parametrize("mask", [None, torch.zeros_like(IDS)], ids=["tokens", "only-padding"])
def test_labels_that_are_all_ignored_leave_everything_finite(kind, mask):
    method = make(kind, nano())
    for _ in range(3):
        method.step({"input_ids": IDS, "attention_mask": mask}, torch.full_like(IDS, -100))
        assert method.metrics["task_loss"] == method.metrics["labelled_tokens"] == 0
        assert torch.tensor(list(method.metrics.values())).isfinite().all()
        method.step(counting())
    assert_finite(method)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_goodness_of_ten_thousand_leaves_everything_finite(dtype):
    model = nano().to(dtype)
    model.wte.weight.data *= 100
    method = altopt.ForwardForward(model, {"threshold": 2, "learning_rate": 1e-3})
    method.steps = 1  # A first step would refuse this threshold.
    loss = method.step(counting())
    assert loss == pytest.approx(1e4, rel=0.3)
    assert method.step(counting()) == pytest.approx(loss, rel=0.01)
    assert_finite(method)


@each_method
def test_a_nan_activation_reaches_no_weight_and_training_goes_on(kind):
    method = make(kind, nano())
    method.step(counting())
    with (
        method.model.h[1].register_forward_hook(lambda _, __, output: output * torch.nan),
        pytest.warns(altopt.AltoptWarning, match="not finite"),
    ):
        method.step(counting())
    assert method.step(counting()) > 0
    assert_finite(method)
