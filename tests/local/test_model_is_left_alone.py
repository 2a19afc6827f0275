"""Cutting a model into stages keeps autograd's rules, and leaves nothing in the model."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from accelerate import dispatch_model
from torch import nn

from tests.local.models import (
    LAYOUTS,
    WIDTH,
    assert_same_state,
    both_methods,
    changed,
    counting,
    each_method,
    hugging_face,
    make,
    nano,
    weights,
)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.in_place = nn.Linear(WIDTH, WIDTH), False

    def forward(self, x):
        change = self.layer(x.tanh())
        return x.add_(change) if self.in_place else x + change


@pytest.mark.parametrize(("kind", "config"), [("forward-forward", {}), ("head", {}), ("head", {"warmup_steps": 2})])
def test_a_block_may_change_its_input_in_place(kind, config):
    model = nano()
    model.h = nn.ModuleList(Residual() for _ in range(3))
    twin = copy.deepcopy(model)
    for block in twin.h:
        block.in_place = True
    for each in (model, twin):
        method = make(kind, each, **config)
        for step in range(3):
            method.step(counting(step))
    assert_same_state(weights(twin), weights(model))


@each_method
def test_a_weight_that_is_frozen_later_stays_as_it_is(kind):
    method = make(kind, model := nano())
    method.step(counting())
    model.h[1].requires_grad_(False)
    before = weights(model)
    method.step(counting())
    assert {name.split(".")[1] for name in changed(model, before) if name.startswith("h.")} == {"0", "2"}


@both_methods
@pytest.mark.parametrize("layout", ["nano", "llama"])
def test_copies_are_plain_and_all_is_freed_with_the_last_reference(kind, layout):
    def trial():
        method = make(kind, model := LAYOUTS[layout]())
        method.step(counting())
        assert b"altopt.local" not in pickle.dumps(model)
        return [weakref.ref(each) for each in (method, *model.modules(), *model.parameters())]

    trial()  # torch's lazy imports may keep the first.
    gc.disable()
    try:
        assert [type(each()) for each in trial() if each() is not None] == []
    finally:
        gc.enable()


@both_methods
def test_a_device_map_of_one_device_changes_nothing(kind):
    model = hugging_face("llama")
    twin = dispatch_model(copy.deepcopy(model), {"": "cpu"}, force_hooks=True, main_device="cpu")
    for each in (model, twin):
        make(kind, each).step(counting())
    assert_same_state(weights(twin), weights(model))


@pytest.mark.gpu(needs=2)
@both_methods
def test_a_model_over_two_gpus_is_refused_with_what_to_do(kind):
    with pytest.raises(ValueError, match=r"cannot run under nn\.DataParallel.*torchrun --nproc-per-node 2"):
        make(kind, nn.DataParallel(nano().cuda(), [0, 1]))
    places = {"model": 0, "lm_head": 1}
    with pytest.raises(ValueError, match=r"lm_head\.weight is sharded or on another device.*device_map"):
        make(kind, dispatch_model(hugging_face("llama"), places))
    assert torch.tensor(make(kind, nn.DataParallel(nano().cuda(), [0])).step(counting())).isfinite()
