"""What stands in for a `forward` neither outlives its model nor reaches a copy of it."""

import copy
import functools
import gc
import pickle
import weakref

import pytest
import torch
from accelerate import Accelerator
from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module
from torch import nn

import altopt
from altopt.low_rank.gradient import projection_of


def network():
    return nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 8))


def attributes(model):
    return [(set(vars(each)), len(each._forward_hooks), len(each._forward_pre_hooks)) for each in model.modules()]


@pytest.mark.parametrize("steps", [0, 2])
def test_model_and_optimizer_are_freed_with_their_last_reference(steps):
    def trained():
        optimizer = altopt.prepare(model := network(), 1e-3, rank=4)
        for _ in range(steps):
            model(torch.randn(8, 32)).sum().backward()
            optimizer.step()
        return [weakref.ref(each) for each in (model, model[0], model[0].weight, optimizer)]

    trained()  # A lazy import may keep the frames of the first.
    gc.disable()
    try:
        assert [reference() for reference in trained()] == [None] * 4
    finally:
        gc.enable()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_nothing_of_ours(duplicate):
    altopt.prepare(model := network(), 1e-3, rank=4)
    assert attributes(duplicate(model)) == attributes(network()) != attributes(model)
    assert b"altopt" not in pickle.dumps(model)
    assert attributes(altopt.restore(model)) == attributes(network())


@pytest.mark.parametrize("hook_comes_first", [True, False])
def test_accelerates_hooks_may_come_before_or_after(hook_comes_first):
    model, inputs = network(), torch.randn(4, 32)
    actions = [lambda: altopt.prepare(model, 1e-3, rank=4)]
    actions.insert(not hook_comes_first, lambda: add_hook_to_module(model[0], AlignDevicesHook("cpu")))
    for action in actions:
        action()
    twin = copy.deepcopy(model)
    expected = twin(inputs)
    nn.init.zeros_(model[0].weight)
    assert torch.equal(twin(inputs), expected)
    for each in (model, twin):
        each(inputs).sum().backward()
    assert [bool(projection_of(each[0].weight.grad)) for each in (model, twin)] == [True, False]
    remove_hook_from_module(altopt.restore(model)[0])
    model.zero_grad()
    model(inputs).sum().backward()
    assert type(model[0].weight.grad) is torch.Tensor


@pytest.mark.gpu(needs=2)
def test_data_parallel_is_refused_with_the_command_to_use():
    altopt.prepare(model := network().cuda(), 1e-3, rank=4)
    with pytest.raises(ValueError, match="torchrun --nproc-per-node"):
        nn.DataParallel(model)(torch.randn(4, 32, device="cuda"))


def test_a_single_layer_works_under_accelerates_mixed_precision():
    optimizer = altopt.prepare(layer := nn.Linear(32, 32), 1e-3, rank=4, target_modules=["weight"])
    wrapped, _ = Accelerator(cpu=True, mixed_precision="bf16").prepare(layer, optimizer)
    wrapped(torch.randn(4, 32)).sum().backward()
    assert projection_of(layer.weight.grad)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_forward_that_was_wrapped_afterwards_uses_its_own_weights(duplicate):
    altopt.prepare(model := network(), 1e-3, rank=4)
    model[0].forward = functools.partial(model[0].forward)
    expected = (twin := duplicate(model))(inputs := torch.randn(4, 32))
    nn.init.zeros_(model[0].weight)
    assert torch.equal(twin(inputs), expected)
