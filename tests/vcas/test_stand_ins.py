"""What VCAS puts into a model keeps autograd's rules, and neither outlives the model nor reaches its copies."""

import copy
import functools
import gc
import operator
import pickle
import weakref

import pytest
import torch
from accelerate import dispatch_model
from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module
from torch import nn
from torch.utils.checkpoint import checkpoint

import altopt.vcas
from tests.training import assert_identical, relative_error
from tests.vcas import models
from tests.vcas.statistics import assert_unbiased, draws, gradient
from tests.vcas.test_adaptive import adaptive, always_pays, run

CHECKPOINT = functools.partial(checkpoint, use_reentrant=False)


class Overwriting(models.Block):
    """Changes a layer's input in place, where torch allows that because its layer keeps a copy."""

    def forward(self, x):
        x = 2 * x.float().tanh()
        x = x if torch.is_autocast_enabled("cpu") else x.transpose(0, 1)
        x += self.down(self.up(x).relu())
        return x if torch.is_autocast_enabled("cpu") else x.transpose(0, 1)


@pytest.mark.parametrize("autocast", [False, True], ids=["transposed", "autocast"])
@pytest.mark.parametrize("checkpointed", [None, "by-user", "by-vcas"])
def test_a_layers_input_may_change_in_place_where_torch_allows_it(autocast, checkpointed, either_way):
    model, loss = models.own(block=Overwriting, call=CHECKPOINT if checkpointed == "by-user" else operator.call)
    loss = torch.autocast("cpu", torch.bfloat16, enabled=autocast)(loss)
    exact = gradient(model, loss)
    altopt.vcas.apply(model, checkpoint=checkpointed == "by-vcas").set_ratios(act=0.7, weight=0.7)
    assert_unbiased(draws(model, loss, 48), exact, 2e-2 if autocast else 1e-5)


def test_a_checkpointed_block_that_overwrites_its_argument_is_refused_as_by_torch():
    class Doubling(models.Block):
        def forward(self, x):
            return super().forward(x.mul_(2))

    blocks = nn.Sequential(Doubling())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        CHECKPOINT(blocks, models.features()).sum().backward()
    altopt.vcas.apply(blocks, checkpoint=True).set_ratios(act=0.5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        blocks(models.features()).sum().backward()


@pytest.mark.parametrize("recompute", [False, True])
def test_a_weight_that_is_frozen_between_the_passes_gets_no_gradient(recompute, either_way):
    model, loss = models.own()
    altopt.vcas.apply(model, checkpoint=recompute).set_ratios(act=0.5, weight=0.5)
    value = loss()
    frozen = set(model.blocks[1].up.requires_grad_(False).parameters())
    value.backward()
    assert all((param.grad is None) == (param in frozen) for param in model.parameters())


@always_pays
@pytest.mark.parametrize("call", [operator.call, CHECKPOINT], ids=["plain", "checkpointed"])
def test_by_default_blocks_and_the_head_keep_both_of_those_rules(call):
    model = models.WithWideHead(Overwriting, call=call)
    model.head, model.wide = nn.Linear(models.WIDTH, 256), nn.Linear(256, 256)
    x, labelled = models.features(), (torch.arange(models.TOKENS) < 2)[:, None]

    def with_head(hidden):
        hidden = hidden.float().tanh() * 2
        hidden += model.wide(hidden)
        return (hidden * labelled).square().mean()

    loss = torch.autocast("cpu", torch.bfloat16)(lambda: call(with_head, model(x)))
    exact = gradient(model, loss)
    altopt.vcas.apply(model, altopt.vcas.VcasSampleArguments(act_var_tau=0, w_var_tau=0))
    for _ in range(3):
        assert relative_error([*gradient(model, loss).values()], [*exact.values()]) < 1e-2
    if call is not CHECKPOINT:  # There torch itself refuses a recomputation that saves fewer tensors.
        model.zero_grad()
        value = loss()
        for name in (frozen := {"wide.weight", "blocks.0.up.weight"}):
            model.get_parameter(name).requires_grad_(False)
        value.backward()
        assert {name for name, each in model.named_parameters() if each.grad is not None} == exact.keys() - frozen


def around():
    model = models.Stack(models.Around, call=operator.call)
    for block in model.blocks:
        block._gradient_checkpointing_func = CHECKPOINT
    return model


@always_pays
@pytest.mark.parametrize("build", [models.Stack, around])
@pytest.mark.parametrize("is_adaptive", [False, True])
def test_the_model_and_the_scheme_are_freed_with_the_last_reference(build, is_adaptive):
    def trial():
        model = build()
        scheme = altopt.vcas.apply(model, adaptive=is_adaptive)
        if not is_adaptive:
            scheme.set_ratios(act=0.5, weight=0.5)
        run(model, range(4))
        return [weakref.ref(each) for each in (scheme, *model.modules(), *model.parameters())]

    trial()  # torch's lazy imports may keep the first.
    gc.disable()
    try:
        assert [each() for each in trial() if each() is not None] == []
    finally:
        gc.enable()


@always_pays
def test_a_scheme_and_a_graph_outlast_their_model():
    model, scheme = adaptive()
    run(model, range(3))
    state, freed = scheme.state_dict(), weakref.ref(model.blocks[0])
    del model
    assert freed() is None
    assert_identical(scheme.state_dict(), state)
    scheme.remove()
    for recompute in (False, True):
        x = models.features().requires_grad_()
        adaptive(checkpoint=recompute)[0](x).sum().backward()
        assert x.grad.any()


def hooked(model):
    for module in model.modules():
        add_hook_to_module(module, AlignDevicesHook("cpu"))


@always_pays
@pytest.mark.parametrize("hooks", [None, "before", "after"])
def test_copies_are_plain(hooks):
    model = around()
    exact = run(copy.deepcopy(model), [0])
    if hooks == "before":
        hooked(model)
    scheme = altopt.vcas.apply(model, adaptive=True)
    if hooks == "after":
        hooked(model)
    run(model, range(3))
    assert scheme.act_ratio_sched[0] < 1
    twin = copy.deepcopy(model)
    assert hooks or b"altopt" not in pickle.dumps(model)  # Accelerate's hooks cannot be pickled.
    for param in model.parameters():
        nn.init.zeros_(param)
    assert_identical(run(twin, [0]), exact)


def test_removal_leaves_nothing_behind_and_works_below_a_wrapper():
    model = around()
    before, exact = [set(vars(module)) for module in model.modules()], run(copy.deepcopy(model), [0])
    altopt.vcas.apply(model, adaptive=True).remove()
    assert [set(vars(module)) for module in model.modules()] == before
    (scheme := altopt.vcas.apply(model)).set_ratios(act=0.5, weight=0.5)
    layer = model.blocks[0].up
    layer.forward = functools.partial(layer.forward)
    scheme.remove()
    assert_identical(run(model, [0]), exact)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_model_with_a_device_map_is_sampled_as_one_without(checkpointed):
    def sampled(dispatch):
        torch.manual_seed(0)
        model, loss = models.checkpointed(*models.llama()) if checkpointed else models.llama()
        if dispatch:
            dispatch_model(model, {"": "cpu"}, force_hooks=True, main_device="cpu")
        (scheme := altopt.vcas.apply(model)).set_ratios(act=0.5, weight=0.5)
        grads = gradient(model, loss)
        scheme.remove()
        remove_hook_from_module(model, recurse=True)
        return grads, gradient(model, loss)

    assert_identical(sampled(dispatch=True), sampled(dispatch=False))
