import copy
import io

import pytest
import torch

from tests.local.models import assert_same_state, changed, counting, each_method, make, nano, padded, weights


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@each_method
@pytest.mark.parametrize(("optimizer", "dtype"), [("adamw", torch.float32), ("adamw_8bit", torch.bfloat16)])
@pytest.mark.parametrize("saved_at", [0, 3])
def test_a_resumed_run_is_bit_for_bit_the_same(kind, optimizer, dtype, saved_at):
    config = {"optimizer": optimizer} | ({} if kind == "forward-forward" else {"warmup_steps": 2})
    whole, resumed = (make(kind, nano(width=32, tied=True).to(dtype), **config) for _ in range(2))
    for step in range(saved_at):
        whole.step(padded(step))
    saved = through_a_file({"model": whole.model.state_dict(), "method": whole.state_dict()})
    resumed.step(counting())
    resumed.model.load_state_dict(saved["model"])
    resumed.load_state_dict(saved["method"])
    for step in range(saved_at, 5):
        assert resumed.step(padded(step)) == whole.step(padded(step))
    assert not changed(resumed.model, weights(whole.model))
    assert_same_state(resumed.state_dict(), whole.state_dict())


def state_of(kind, model=None):
    method = make(kind, model or nano())
    method.step(counting(7))
    return method.state_dict()


def with_a_broken_last_optimizer():
    state = state_of("mlp")
    state["optimizers"][-1]["state"][0]["step"] = -1
    return state


def with_a_nan():
    state = state_of("mlp")
    state["tensors"]["target_norms"][0] = torch.nan
    return state


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nano().state_dict(), "not the state dict of"),
        (lambda: state_of("mlp") | {"format_version": 3}, "format version 3"),
        (lambda: state_of("forward-forward"), "is for ForwardForward"),
        (lambda: state_of("head"), "saved with the synthesizer 'head', and this method was given 'mlp'"),
        (lambda: state_of("mlp") | {"config": {"synthesizer": "mlp"}}, "must have a value for each of"),
        (lambda: state_of("mlp", nano(4)), "another number of blocks"),
        (lambda: state_of("mlp", nano(width=8)), "not a finite tensor of shape"),
        (lambda: state_of("mlp", nano(tied=True)), "0 parameters named 'wte.weight'"),
        (lambda: state_of("mlp") | {"steps": -1}, "number of steps"),
        (lambda: state_of("mlp") | {"loss_scale": (0.0, 1)}, "loss scale"),
        (lambda: {key: value for key, value in state_of("mlp").items() if key != "steps"}, "lacks steps"),
        (with_a_broken_last_optimizer, "not a count"),
        (with_a_nan, "target_norms is not a finite"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(build, message):
    method = make("mlp", nano())
    method.step(counting())
    before = copy.deepcopy(method.state_dict())
    with pytest.raises(ValueError, match=message):
        method.load_state_dict(build())
    assert_same_state(method.state_dict(), before)


def test_forward_forward_refuses_the_state_of_a_deeper_model():
    with pytest.raises(ValueError, match="another number of blocks than the model's 3"):
        make("forward-forward", nano()).load_state_dict(state_of("forward-forward", nano(4)))
