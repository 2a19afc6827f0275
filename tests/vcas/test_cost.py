"""What a sampled backward pass computes, and what it leaves as it was."""

import copy
import functools
import logging
import math

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import altopt.vcas
from altopt.vcas.selection import Selection
from tests.variants import each_backend, on
from tests.vcas import models
from tests.vcas.models import checkpointed, own, under_autocast, with_lora
from tests.vcas.statistics import assert_unbiased, draws, gradient

FAMILIES = {
    "bert": models.bert,
    "bert-eager": lambda: models.bert(attn_implementation="eager"),
    "vit": models.vit,
    "gpt2": models.gpt2,
    "llama": models.llama,
    "llama-lora-autocast": lambda: under_autocast(*with_lora(*models.llama())),
    "own": own,
}


class ProductCounter(TorchDispatchMode):
    flops = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in (torch.ops.aten.mm.default, torch.ops.aten.mm.out):
            self.flops += 2 * args[0].numel() * args[1].shape[1]
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("family", FAMILIES)
def test_results_keys_and_ratios_of_one_are_exact(family, either_way):
    model, loss = FAMILIES[family]()
    exact, keys, generator = gradient(model, loss), list(model.state_dict()), torch.get_rng_state()
    value = (torch.manual_seed(1), loss())[1]
    scheme = altopt.vcas.apply(model, adaptive=False)
    torch.testing.assert_close(gradient(model, loss), exact, rtol=0, atol=0)

    scheme.set_ratios(act=0.5, weight=0.5)
    assert torch.equal((torch.manual_seed(1), loss())[1], value)
    assert list(model.state_dict()) == keys
    assert any(not torch.equal(grad, exact[name]) for name, grad in gradient(model, loss).items())
    assert torch.equal(torch.get_rng_state(), generator)

    scheme.remove()
    assert not any("forward" in vars(module) for module in model.modules())
    torch.testing.assert_close(gradient(model, loss), exact, rtol=0, atol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_dropped_samples_are_absent_from_the_whole_block(family, monkeypatch):
    model, loss = FAMILIES[family]()
    altopt.vcas.apply(model).set_ratios(act=0.5, weight=0.5)
    scattered, scatter = [], Selection.scatter
    monkeypatch.setattr(Selection, "scatter", lambda self, kept: scattered.append(kept.shape) or scatter(self, kept))
    loss().backward()
    leaving_a_block = (models.SAMPLES // 2, models.TOKENS, models.WIDTH)
    assert scattered == [leaving_a_block] * (1 if "lora" in family else 2)


@on("reference", "cpp")
def test_on_a_cpu_samples_that_stay_as_zeros_cost_no_product(variant, either_way):
    test_products_cost_what_the_ratios_say(variant)


@each_backend
def test_products_cost_what_the_ratios_say(variant):
    blocks = nn.Sequential(models.Block(), models.Block()).to(variant.device)
    x = models.features(8, 4).to(variant.device).requires_grad_()
    scheme, flops = altopt.vcas.apply(blocks, backend=variant.name), []
    for ratio in (1, 0.5):
        scheme.set_ratios(act=ratio, weight=ratio)
        loss = blocks(x).square().sum()
        with ProductCounter() as counter:
            loss.backward()
        flops.append(counter.flops)
    assert flops[1] / flops[0] == 0.375


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "cuda"])
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_no_host_sync_on_a_gpu(backend, recompute):
    model, loss = own(device="cuda")
    altopt.vcas.apply(model, backend=backend, checkpoint=recompute).set_ratios(act=0.45, weight=0.5)
    loss().backward()  # The first recomputation checks itself.
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(each.grad.isfinite().all() for each in model.parameters())


def test_no_value_is_read_on_the_host(monkeypatch):
    """Tensors on the meta device have no values, so any such read raises."""
    monkeypatch.setattr(torch.Tensor, "data_ptr", lambda _: 16)  # They have no memory either, which jobs check.
    model, loss = own(device="meta")
    altopt.vcas.apply(model, backend="reference").set_ratios(act=[0.3, 0.45], weight=0.5)
    loss().backward()
    assert all(each.grad.shape == each.shape for each in model.parameters())


def batches_seen(layer, loss):
    seen = []
    layer.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    loss().backward()
    return seen


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_the_kept_samples_alone(reentrant, caplog):
    model, loss = checkpointed(*models.llama(), use_reentrant=reentrant)
    altopt.vcas.apply(model).set_ratios(act=0.5, weight=0.5)
    assert batches_seen(model.model.layers[0].input_layernorm, loss) == [6, 3]
    assert "VCAS" not in caplog.text


def test_dropout_recomputes_the_whole_batch_and_is_logged_once(caplog):
    model, loss = checkpointed(*models.bert())
    altopt.vcas.apply(model).set_ratios(act=0.5, weight=0.5)
    with caplog.at_level(logging.INFO, "altopt.vcas"):
        loss().backward()
        assert batches_seen(model.bert.encoder.layer[0].intermediate, loss) == [6, 6]
    (message,) = (record.getMessage() for record in caplog.records if record.name == "altopt.vcas")
    assert "dropout" in message


def test_recomputing_runs_a_parameters_hooks_once():
    model, loss = own()
    altopt.vcas.apply(model, checkpoint=True).set_ratios(act=0.5)
    calls = []
    model.blocks[0].up.weight.register_hook(calls.append)
    loss().backward()
    assert len(calls) == 1


def under_users_checkpoint(reentrant):
    """Square layers on a matrix: there, a saved weight swapped for its transpose would raise no error."""
    model = models.Stack(lambda: nn.Sequential(nn.Linear(models.WIDTH, models.WIDTH), nn.Tanh()))
    model.call, x = functools.partial(checkpoint, use_reentrant=reentrant), models.features()[:, 0]
    return model, lambda: model(x).square().mean()


@pytest.mark.parametrize(
    "build",
    [
        own,
        lambda: checkpointed(*models.bert()),
        *(functools.partial(under_users_checkpoint, each) for each in (False, True)),
    ],
    ids=["own", "checkpointed", "by-user", "by-user-reentrant"],
)
def test_a_forward_pass_keeps_the_ratios_it_ran_with(build):
    model, loss = build()
    exact, scheme = gradient(model, loss), altopt.vcas.apply(model, adaptive=False)

    def then_changed():
        value = loss()
        scheme.set_ratios(act=0.5, weight=0.5)
        return value

    torch.testing.assert_close(gradient(model, then_changed), exact, rtol=0, atol=0)


def test_two_forward_passes_with_unlike_settings_under_a_checkpoint():
    model, loss = under_users_checkpoint(reentrant=False)
    exact, scheme = gradient(model, loss), altopt.vcas.apply(model, adaptive=False)

    def both():
        first = loss()
        scheme.set_ratios(act=0.5, weight=0.5)
        return first + 0 * loss()

    torch.testing.assert_close(gradient(model, both), exact, rtol=0, atol=0)


def test_blocks_that_checkpoint_around_forward():
    (model, loss), function = own(block=models.Around), functools.partial(checkpoint, use_reentrant=False)
    scheme = altopt.vcas.apply(model, adaptive=False)
    for block in model.blocks:
        block._gradient_checkpointing_func = function
    exact = gradient(model, loss)
    scheme.set_ratios(act=0.5, weight=0.5)
    assert_unbiased(draws(model, loss, 64), exact)
    assert batches_seen(model.blocks[0].norm, loss) == [6, 3]
    scheme.remove()
    assert model.blocks[0]._gradient_checkpointing_func is function
    assert not model._forward_pre_hooks


def test_a_custom_function_gets_a_plain_tensor():
    addresses = []

    class Fused(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: addresses.append(grad.data_ptr()) or grad.mul_(2))

    class WithKernel(models.Block):
        def forward(self, x):
            return self.down(Fused.apply(self.up(x)))

    model, loss = own(block=WithKernel)
    altopt.vcas.apply(model).set_ratios(act=0.5)
    loss().backward()
    assert len(addresses) == 2
    assert all(addresses)


@each_backend
def test_zero_gradients_give_zeros(variant, either_way):
    model, loss = own(depth=1, device=variant.device)
    altopt.vcas.apply(model, backend=variant.name).set_ratios(act=0.5, weight=0.5)
    assert not any(grad.any() for grad in gradient(model, lambda: 0 * loss()).values())


@each_backend
@pytest.mark.parametrize("samples", [1, 3])
def test_at_least_one_sample_and_one_row_are_kept(variant, samples, either_way):
    model, loss = own(depth=1, samples=samples, device=variant.device)
    altopt.vcas.apply(model, backend=variant.name).set_ratios(act=1e-6, weight=1e-6)
    assert all(grad.any() for _ in range(3) for grad in gradient(model, loss).values())


def test_rows_of_padding_are_dropped_for_free():
    model, x = models.Stack(), models.features(tokens=8)

    def loss():
        return model(x)[:, :3].square().sum()

    exact = gradient(model, loss)
    altopt.vcas.apply(model).set_ratios(weight=0.4)
    torch.testing.assert_close(gradient(model, loss), exact)


@each_backend
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("ratios", [{"act": 0.01}, {"weight": 0.01}], ids=["samples", "rows"])
def test_an_fp16_overflow_reaches_the_scaler(variant, ratios, either_way):
    blocks, x = nn.Sequential(models.Block()).to(variant.device), models.features().to(variant.device)
    for frozen in (blocks[0].norm, blocks[0].up, blocks[0].down.bias):
        frozen.requires_grad_(False)  # Leaves a sampled gradient alone to carry the overflow.
    altopt.vcas.apply(blocks, backend=variant.name).set_ratios(**ratios)
    optimizer, scaler = torch.optim.SGD(blocks.parameters(), 1.0), torch.amp.GradScaler(variant.device.type, 2.0**10)
    before = blocks[0].down.weight.clone()
    with torch.autocast(variant.device.type, torch.float16):
        output = blocks(x.half()).float()
    scaler.scale(1e-3 * output.sum() + 1e3 * output[4, 2, 7]).backward()
    scaler.step(optimizer)
    scaler.update()
    assert math.log2(scaler.get_scale()) == 9
    assert torch.equal(blocks[0].down.weight, before)


def test_a_compiled_model_samples_the_same():
    model, x = models.Stack(), models.features()
    twin = copy.deepcopy(model)
    for each in (model, twin):
        altopt.vcas.apply(each, seed=0).set_ratios(act=0.5, weight=0.5)
    compiled = torch.compile(twin, backend="eager")
    torch.testing.assert_close(gradient(twin, lambda: compiled(x).sum()), gradient(model, lambda: model(x).sum()))


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("prepare", [lambda *both: both, checkpointed], ids=["plain", "checkpointed"])
def test_a_backward_call_in_a_compiled_function_is_not_traced(prepare, dropout):
    """The kernels take raw pointers, and a traced graph may free the tensors behind those."""
    model, loss = prepare(*models.bert(hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout))
    altopt.vcas.apply(model).set_ratios(act=0.5, weight=0.5)
    traced = []
    torch.compiler.reset()
    backward = torch.compile(lambda loss: loss.backward(), backend=lambda graph, _: traced.append(graph) or graph)
    backward(loss())
    assert not traced
    assert all(param.grad is not None for param in model.parameters())


def test_fp64_warns_of_the_slow_path():
    model, x = models.Stack().double(), models.features().double()
    altopt.vcas.apply(model).set_ratios(act=0.5, weight=0.5)
    with pytest.warns(altopt.AltoptWarning, match="slow path"):
        model(x).sum().backward()
    assert model.blocks[0].up.weight.grad.dtype is torch.float64
