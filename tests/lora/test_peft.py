"""`lora_param_groups` and the optimizers on real PEFT models."""

import copy

import peft
import pytest
import torch
from peft.optimizers import create_riemannian_optimizer
from torch import nn
from transformers.pytorch_utils import Conv1D

import altopt
from tests.lora.oracle import Oracle, error, give_gradients

pytestmark = pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|groups|Unsupported layer type).*:UserWarning")


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(4, 6, 10))


def zoo():
    layers = {
        "linear": nn.Linear(12, 10),
        "gpt": Conv1D(10, 12),
        "embedding": nn.Embedding(20, 8),
        "conv1": nn.Conv1d(4, 6, 3),
        "conv2": nn.Conv2d(4, 6, 3),
        "conv3": nn.Conv3d(2, 6, 2),
        "grouped": nn.Conv2d(4, 12, 3, groups=2),
        "experts": Experts(),
        "head": nn.Linear(10, 2),
    }
    return nn.ModuleDict(layers)


def adapted(targets, **options):
    return peft.get_peft_model(zoo(), peft.LoraConfig(target_modules=targets, **{"r": 4, **options}))


def factors_of(model, fragment=""):
    return [param for name, param in model.named_parameters() if fragment in name and name.count("lora_")]


def step_beside_oracles(model, views):
    """`views` turns the factors, or their gradients, into a list of pairs of matrices."""
    factors = [p for name, p in model.named_parameters() if "lora_" in name and "magnitude" not in name and p.ndim > 1]
    for factor in factors:
        nn.init.normal_(factor, std=0.3)
    optimizer = altopt.ScaledSGD(altopt.lora_param_groups(model), 0.01)
    others = [p for p in model.parameters() if p.requires_grad and p not in set(factors)]
    give_gradients(model.parameters())
    oracles = [Oracle(*pair, 0.01, 1.0) for pair in views(factors)]
    for oracle, grads in zip(oracles, views([factor.grad for factor in factors]), strict=True):
        oracle.step(*grads)
    plain = [param.detach() - 0.01 * param.grad for param in others]
    optimizer.step()
    for pair, oracle in zip(views(factors), oracles, strict=True):
        assert max(map(error, pair, oracle.factors)) < 1e-5
    torch.testing.assert_close(others, plain)
    return len(oracles), len(others)


def in_turn(tensors):
    return [(a.flatten(1), b.flatten(1)) for a, b in zip(tensors[::2], tensors[1::2], strict=True)]


def test_every_kind_of_layer_at_different_ranks_with_a_saved_head():
    targets = ["linear", "gpt", "embedding", "conv1", "conv2", "conv3"]
    model = adapted(targets, rank_pattern={"gpt": 2, "conv2": 3}, modules_to_save=["head"])
    assert step_beside_oracles(model, in_turn) == (6, 2)
    listed = [param for group in altopt.lora_param_groups(model) for param in group["params"]]
    assert sorted(map(id, listed)) == sorted(id(param) for param in model.parameters() if param.requires_grad)


@pytest.mark.parametrize("option", ["use_dora", "lora_bias"])
def test_vectors_of_an_adapter_are_plain(option):
    assert step_beside_oracles(adapted(["linear", "conv2"], **{option: True}), in_turn) == (2, 2)


def test_four_packed_experts_are_four_pairs():
    def each_expert(tensors):
        a, b = tensors
        return [(a.view(4, 2, -1)[expert], b.view(-1, 2, 4)[..., expert]) for expert in range(4)]

    model = adapted([], r=2, lora_alpha=2, target_parameters=["experts.up"])
    assert step_beside_oracles(model, each_expert) == (4, 0)
    deltas = model.base_model.model.experts.get_delta_weight("default")
    for delta, (a, b) in zip(deltas, each_expert(factors_of(model)), strict=True):  # PEFT reads them the same way.
        torch.testing.assert_close(delta, b @ a if delta.shape == (len(b), a.shape[1]) else (b @ a).T)


def test_each_group_of_a_convolution_is_a_pair():
    def each_group(tensors):
        return list(zip(*(tensor.flatten(1).chunk(2) for tensor in tensors), strict=True))

    assert step_beside_oracles(adapted(["grouped"]), each_group) == (2, 0)


def test_several_adapters():
    model = adapted(["linear"])
    model.add_adapter("other", peft.LoraConfig(r=3, target_modules=["linear"]))
    (group,) = altopt.lora_param_groups(model)
    assert [name.split(".")[-2] for name in group["param_names"]] == ["default", "default"]
    model.base_model.set_adapter(["default", "other"])
    assert step_beside_oracles(model, lambda tensors: [tensors[::2], tensors[1::2]]) == (2, 0)


def test_a_frozen_factor_is_listed_beside_its_partner():
    model = adapted(["linear"])
    a, b = factors_of(model)
    a.requires_grad_(False)
    optimizer, oracle = altopt.ScaledSGD(altopt.lora_param_groups(model), 0.01), Oracle(a, b, 0.01, 1.0)
    give_gradients([b])
    optimizer.step(), oracle.step(None, b.grad)
    assert max(map(error, (a, b), oracle.factors)) < 1e-6


@pytest.mark.parametrize("optimizer_class", [altopt.ScaledSGD, altopt.lora.SGD])
def test_b_lr_ratio_follows_the_schedule(optimizer_class):
    moves = []
    for ratio in (1, 16):
        torch.manual_seed(0)
        model = adapted(["linear"])
        optimizer = optimizer_class(altopt.lora_param_groups(model, b_lr_ratio=ratio), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = 0.01
        give_gradients(factors_of(model))
        optimizer.step()
        moves.append(factors_of(model))
    torch.testing.assert_close(moves[1], [moves[0][0], 16 * moves[0][1]])


@pytest.mark.parametrize("source", [altopt.lora_param_groups, nn.Module.named_parameters])
def test_simultaneous_follows_peft(source):
    ours = peft.get_peft_model(
        nn.Sequential(nn.Linear(24, 32), nn.Tanh(), nn.Linear(32, 16)), peft.LoraConfig(r=4, target_modules=["0", "2"])
    )
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours)
    shared = {"lr": 1e-2, "eps": 1e-12, "weight_decay": 0.01}
    optimizers = [
        altopt.ScaledAdamW(source(ours), optimizer_reg=1e-2, simultaneous=True, **shared),
        create_riemannian_optimizer(theirs, torch.optim.AdamW, **shared),
    ]
    for _ in range(10):
        x, y = torch.randn(64, 24), torch.randn(64, 16)
        for model, optimizer in zip((ours, theirs), optimizers, strict=True):
            optimizer.zero_grad()
            (model(x) - y).square().mean().backward()
            optimizer.step()
    for found, expected, before in zip(*map(factors_of, (ours, theirs, start)), strict=True):
        assert error(found - before, expected - before) < 1e-3


@pytest.mark.parametrize("adapters", ["peft", "experts"])
def test_it_learns_on_a_4_bit_base(adapters):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    model = nn.Sequential(bitsandbytes.nn.Linear4bit(64, 64, compute_dtype=torch.float32, quant_type="nf4")).to("cpu")
    assert model[0].weight.dtype is torch.uint8
    codes = model[0].weight.detach().clone()
    base = model[0]
    if adapters == "peft":
        model.is_loaded_in_4bit = True
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["0"]))
    else:
        altopt.add_moe_lora(model, ["0"], num_experts=4)
    x = torch.randn(32, 64)
    target = model(x).detach() + x[:, :2] @ torch.randn(2, 64) * 0.2
    optimizer = altopt.ScaledAdamW(altopt.lora_param_groups(model), 5e-3)

    def closure():
        optimizer.zero_grad()
        (loss := (model(x) - target).square().mean()).backward()
        return loss.item()

    losses = [optimizer.step(closure) for _ in range(30)]
    assert losses[-1] < 0.3 * losses[0]
    assert torch.equal(base.weight.data, codes)


def test_a_model_without_trainable_adapters_is_refused():
    for model in (zoo(), adapted(["linear"]).requires_grad_(False)):
        with pytest.raises(ValueError, match="no trainable LoRA adapters"):
            altopt.lora_param_groups(model)
    with pytest.raises(ValueError, match="b_lr_ratio"):
        altopt.lora_param_groups(adapted(["linear"]), b_lr_ratio=-1)
