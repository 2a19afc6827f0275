"""From its third step on, an optimizer reuses its table of jobs. Whatever changes, it must step as a new one would."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import altopt
from tests.lora.oracle import give_gradients, make_pair
from tests.training import assert_identical, params_of, snapshot, train
from tests.variants import on


def build(optimizer_class=altopt.ScaledAdamW, backend="cpp", device="cpu"):
    plain, frozen = make_pair(3, 9, 8, dtype=torch.bfloat16, device=device), make_pair(2, 6, 6, device=device)
    packed = make_pair(2, 5, 4, experts=(2,), device=device)
    frozen[0].requires_grad_(False)
    a, b = (
        [(f"{i}.lora_{'AB'[side]}", pair[side]) for i, pair in enumerate((plain, frozen, packed))] for side in (0, 1)
    )
    groups = [{"params": b, "lr_ratio": 2}, {"params": [("bias", nn.Parameter(torch.ones(5, device=device))), *a]}]
    return optimizer_class(groups, 0.01, weight_decay=0.1, backend=backend)


def steady(*args):
    optimizer = build(*args)
    for _ in range(2):
        give_gradients(params_of(optimizer))
        optimizer.step()
    give_gradients(params_of(optimizer))
    return optimizer


def step_beside_a_copy(optimizer):
    """Returns whether the optimizer built its jobs anew. A copy always does."""
    other = copy.deepcopy(optimizer)
    for ours, theirs in zip(params_of(optimizer), params_of(other), strict=True):
        theirs.grad = ours.grad
    other.step()
    with mock.patch.object(optimizer, "_update", wraps=optimizer._update) as update:
        optimizer.step()
    assert_identical(snapshot(optimizer), snapshot(other))
    return update.called


@on("cpp", "triton", "cuda")
def test_a_steady_step_builds_no_jobs_and_follows_the_schedule(variant):
    optimizer = steady(altopt.ScaledAdamW, variant.name, variant.device)
    optimizer.param_groups[0].update(lr=0.03, betas=(0.5, 0.9), correct_bias=True)
    versions = [param._version for param in params_of(optimizer)]
    assert not step_beside_a_copy(optimizer)
    for param, version in zip(params_of(optimizer), versions, strict=True):
        assert (param._version > version) == param.requires_grad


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


CHANGES = {
    "nothing": lambda optimizer: None,
    "damping": lambda optimizer: setattr(optimizer, "reg", 0.5),
    "storage": lambda optimizer: setattr(first(optimizer), "data", first(optimizer).data + 1),
    "parameter": replace_parameter,
    "dtype": widen,
    "strided gradient": lambda optimizer: setattr(first(optimizer), "grad", first(optimizer).grad.T.contiguous().T),
    "missing gradient": lambda optimizer: setattr(first(optimizer), "grad", None),
    "thawed partner": lambda optimizer: optimizer.param_groups[1]["params"][2].requires_grad_(),
    "loaded state": lambda optimizer: optimizer.load_state_dict(optimizer.state_dict()),
    "cleared state": lambda optimizer: optimizer.state.clear(),
    "step count": lambda optimizer: optimizer.state[first(optimizer)].update(step=40),
}


@pytest.mark.parametrize("optimizer_class", [altopt.ScaledAdamW, altopt.ScaledSGD, altopt.lora.AdamW])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_between_steps_is_noticed(optimizer_class, change):
    optimizer = steady(optimizer_class)
    change(optimizer)
    for _ in range(3):
        step_beside_a_copy(optimizer)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda optimizer: setattr(first(optimizer), "grad", first(optimizer).grad.to_sparse()), "sparse"),
        (lambda optimizer: optimizer.state[first(optimizer)]["exp_avg"].resize_(2), "first moment has shape"),
        (lambda optimizer: first(optimizer).grad.untyped_storage().resize_(0), "no memory"),
        (lambda optimizer: optimizer.param_groups[1].update(lr=-1.0), "lr"),
    ],
)
def test_the_checks_still_hold(spoil, cause):
    optimizer = steady()
    spoil(optimizer)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=cause):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_a_warning_still_names_the_parameter():
    optimizer = steady()
    optimizer.param_groups[1]["params"][0].grad[2] = torch.inf
    with pytest.warns(altopt.AltoptWarning, match=r"gradient of parameter 'bias' \(shape \(5,\)\) has"):
        assert not step_beside_a_copy(optimizer)


def test_no_parameter_or_gradient_is_kept_alive():
    optimizer = altopt.ScaledAdamW(make_pair(2))
    train(optimizer, 3)
    watched = [weakref.ref(tensor) for tensor in (first(optimizer), first(optimizer).grad)]
    replace_parameter(optimizer)
    optimizer.zero_grad()
    gc.collect()
    assert [each() for each in watched] == [None, None]
