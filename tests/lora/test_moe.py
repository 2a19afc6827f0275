"""The expert layer, against a loop over experts."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

import altopt
from altopt.lora import expert_usage, load_balancing_loss, load_moe_lora, save_moe_lora
from tests.training import assert_identical


def base_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(10, 12), nn.Tanh(), Conv1D(7, 12))


def with_experts(**options):
    model = altopt.add_moe_lora(base_model(), ["0", "2"], **{"num_experts": 5, "rank": 3, **options})
    for layer in (model[0], model[2]):
        nn.init.normal_(layer.moe_lora.lora_B)
    return model


def by_loop(layer, x):
    experts = layer.moe_lora
    gates = (x @ experts.gate.T).softmax(-1)
    gates = gates * (gates >= gates.topk(experts.top_k).values[..., -1:])
    if experts.top_k > 1:
        gates = gates / gates.sum(-1, keepdim=True)
    out = layer.forward(x)
    for gate, a, b in zip(gates.unsqueeze(-1).unbind(-2), experts.lora_A, experts.lora_B, strict=True):
        expert = experts.alpha / experts.rank * x @ a.T @ b.T
        weight = gate.detach().sqrt() if experts.riemannian else gate.detach()
        out = out + gate * expert.detach() + weight * (expert - expert.detach())
    return out


@pytest.mark.parametrize("riemannian", [False, True])
@pytest.mark.parametrize("top_k", [1, 2, 5])
def test_output_and_gradients_match_the_loop(riemannian, top_k):
    model = with_experts(top_k=top_k, riemannian=riemannian, alpha=5)
    x, grad = torch.randn(3, 6, 10, requires_grad=True), torch.randn(3, 6, 7)
    inputs = [x, *(param for param in model.parameters() if param.requires_grad)]
    found, expected = model(x), by_loop(model[2], by_loop(model[0], x).tanh())
    torch.testing.assert_close(found, expected)
    grads = torch.autograd.grad(found, inputs, grad)
    torch.testing.assert_close(grads, torch.autograd.grad(expected, inputs, grad), rtol=1e-4, atol=1e-4)
    assert len(grads) == 7
    assert all(each.any() for each in grads)


def test_it_starts_as_the_frozen_base():
    model, x = altopt.add_moe_lora(base_model(), ["0", "2"]), torch.randn(4, 10)
    assert torch.equal(model(x), base_model()(x))
    assert {name for name, param in model.named_parameters() if not param.requires_grad} == set(
        base_model().state_dict()
    )
    factors, gates = altopt.lora_param_groups(model)
    assert factors["packed"] == {"0.moe_lora.lora_A": 8, "2.moe_lora.lora_A": 8}
    assert gates["param_names"] == ["0.moe_lora.gate", "2.moe_lora.gate"]
    assert model[0](x[:0]).shape == (0, 12)


def test_a_second_call_leaves_the_first_adapters_trainable():
    model = altopt.add_moe_lora(altopt.add_moe_lora(base_model(), ["0"]), "[12]", rank=2)
    assert sum(param.requires_grad for param in model.parameters()) == 6


@pytest.mark.parametrize("optimizer_class", [altopt.ScaledAdamW, altopt.ScaledSGD, altopt.lora.AdamW, altopt.lora.SGD])
def test_an_expert_that_no_token_chose_is_not_stepped(optimizer_class):
    model = with_experts()
    optimizer = optimizer_class(altopt.lora_param_groups(model), 0.01, weight_decay=0.1)
    experts = model[0].moe_lora
    model(torch.randn(50, 10)).sum().backward()
    optimizer.step(), optimizer.zero_grad()
    assert expert_usage(model, reset=True)["0"].min() > 0
    before = experts.lora_A.detach().clone(), experts.lora_B.detach().clone()
    model(torch.randn(1, 10)).sum().backward()
    optimizer.step()
    usage = expert_usage(model)["0"]
    assert usage.sum() == 2
    for factor, old in zip((experts.lora_A, experts.lora_B), before, strict=True):
        assert torch.equal((factor != old).flatten(1).any(1), usage > 0)
        assert torch.equal(optimizer.state[factor]["step"], 1 + usage)


@pytest.mark.parametrize("mode", ["autocast", "bf16 base", "all bf16"])
def test_half_precision(mode):
    model, x = with_experts(top_k=5), torch.randn(20, 10)
    expected = torch.autograd.grad(model(x).sum(), model[0].moe_lora.lora_A)[0]
    if mode != "autocast":
        x = x.bfloat16()
        for name, param in model.named_parameters():
            param.data = param.data.bfloat16() if mode == "all bf16" or "moe" not in name else param.data
    with torch.autocast("cpu", enabled=mode == "autocast"):
        out = model(x)
    assert out.dtype is torch.bfloat16
    found = torch.autograd.grad(out.sum(), model[0].moe_lora.lora_A)[0]
    assert (found - expected).norm() < 0.1 * expected.norm()


def test_dropout_acts_only_in_training():
    model, x = with_experts(dropout=0.5), torch.randn(9, 10)
    assert not torch.equal(model(x), model(x))
    assert torch.equal(model.eval()(x), with_experts()(x))


def test_load_balancing_loss():
    model = altopt.add_moe_lora(nn.Sequential(nn.Linear(4, 4)), ["0"], num_experts=4, top_k=1)
    gate = model[0].moe_lora.gate
    with torch.no_grad():
        gate.copy_(3 * torch.eye(4))
    with pytest.raises(RuntimeError, match="there has been none"):
        load_balancing_loss(model)
    model(torch.eye(4))
    assert load_balancing_loss(model).item() == pytest.approx(1)
    crowded = 4 * torch.tensor([3.0, 0, 0, 0]).softmax(0)[0].item()
    loss = load_balancing_loss(model, attention_mask=torch.tensor([[1, 0], [0, 0]]))
    assert loss.item() == pytest.approx(crowded)
    loss.backward()
    assert gate.grad[0, 0] > 0 > gate.grad[1, 0]
    with pytest.raises(ValueError, match="attention_mask has 3 tokens"):
        load_balancing_loss(model, torch.ones(3))


def test_activation_checkpointing_counts_once():
    model, x = with_experts(), torch.randn(6, 10, requires_grad=True)
    gate = model[0].moe_lora.gate
    (expected,) = torch.autograd.grad(model(x).sum() + load_balancing_loss(model), gate)
    once = expert_usage(model, reset=True)
    (checkpoint(model, x, use_reentrant=False).sum() + load_balancing_loss(model)).backward()
    torch.testing.assert_close(gate.grad, expected)
    assert_identical(expert_usage(model), once)
    checkpoint(model, x, use_reentrant=True)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        load_balancing_loss(model)


def test_copies_and_compiled_models_compute_the_same():
    model, x = with_experts(), torch.randn(6, 10)
    expected = model(x)
    expected_grad = torch.autograd.grad(expected.sum(), model[0].moe_lora.lora_A)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), compiled):
        out = other(x)
        torch.testing.assert_close(out, expected)
        torch.testing.assert_close(
            torch.autograd.grad(out.sum(), altopt.lora_param_groups(other)[0]["params"][0]), expected_grad
        )
        assert expert_usage(other)["0"].sum() == 24


@pytest.mark.parametrize(
    ("targets", "options", "cause"),
    [
        (["0"], {"top_k": 9}, "top_k is 9, above num_experts, which is 8"),
        (["0"], {"top_k": 0}, "top_k"),
        (["0"], {"rank": 0}, "rank"),
        (["0"], {"num_experts": 2.5}, "num_experts"),
        (["0"], {"dropout": 1.0}, "dropout"),
        (["0", "q_proj"], {}, "nothing to adapt.*q_proj"),
        ([], {}, "nothing to adapt"),
        ("(", {}, "regular expression"),
        (["0", "1"], {}, "'1' is a Tanh"),
        (["0", "out_proj"], {}, "MultiheadAttention"),
    ],
)
def test_bad_arguments_change_nothing(targets, options, cause):
    model = base_model().append(nn.MultiheadAttention(8, 2))
    with pytest.raises((TypeError, ValueError), match=cause):
        altopt.add_moe_lora(model, targets, **options)
    assert all(param.requires_grad and "moe" not in name for name, param in model.named_parameters())


def test_adapting_twice_is_refused():
    with pytest.raises(ValueError, match="already"):
        altopt.add_moe_lora(with_experts(), ["0"])


def test_adapters_save_and_load_on_their_own(tmp_path):
    model, x, path = with_experts(top_k=3, alpha=5), torch.randn(6, 10), tmp_path / "experts.safetensors"
    save_moe_lora(model, path)
    assert set(safetensors.torch.load_file(path)) == set(model.state_dict()) - set(base_model().state_dict())
    assert list(tmp_path.iterdir()) == [path]
    for other in (base_model(), altopt.add_moe_lora(base_model(), ["0", "2"], 5, 3, 3, 5)):
        assert torch.equal(load_moe_lora(other, path)(x), model(x))
        assert sum(param.requires_grad for param in other.parameters()) == 6


@pytest.mark.parametrize(
    ("target", "spoil", "cause"),
    [
        (base_model, lambda path: path.write_bytes(path.read_bytes()[:-8]), "not a whole safetensors file"),
        (base_model, lambda path: safetensors.torch.save_file({"x": torch.ones(1)}, path), "not written by"),
        (base_model, lambda path: path.write_bytes(path.read_bytes().replace(b'": 1, ', b'": 2, ')), "version 2"),
        (lambda: with_experts(rank=2), None, "rank=2, but was saved with 3"),
        (lambda: base_model()[:2], None, "no such layer"),
        (lambda: base_model()[:2].append(nn.Linear(12, 8)), None, r"2.moe_lora.lora_B is of shape \(5, 7, 3\)"),
        (lambda: altopt.add_moe_lora(base_model().append(nn.Linear(7, 2)), ["3"]), None, "has none for it"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(tmp_path, target, spoil, cause):
    save_moe_lora(with_experts(), path := tmp_path / "experts.safetensors")
    if spoil:
        spoil(path)
    model = target()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=cause):
        load_moe_lora(model, path)
    assert_identical(model.state_dict(), before)


def test_a_head_that_trains_is_saved_with_the_experts(tmp_path):
    model, x = with_experts().append(nn.Linear(7, 2)), torch.randn(6, 10)
    save_moe_lora(model, path := tmp_path / "experts.safetensors")
    with pytest.raises(ValueError, match="no such parameter"):
        load_moe_lora(base_model(), path)
    loaded = load_moe_lora(base_model().append(nn.Linear(7, 2)), path)
    assert torch.equal(loaded(x), model(x))
    assert [param.requires_grad for param in loaded.parameters()] == [p.requires_grad for p in model.parameters()]


class EitherLayer(nn.ModuleList):
    def forward(self, x, index):
        return self[index](x)


def test_the_load_balancing_loss_leaves_out_layers_that_did_not_run():
    model = copy.deepcopy(altopt.add_moe_lora(EitherLayer([nn.Linear(4, 4), nn.Linear(4, 4)]), "all-linear"))
    for index in (0, 1):
        model.zero_grad()
        (model(torch.randn(3, 4), index).sum() + load_balancing_loss(model)).backward()
        assert model[1 - index].moe_lora.gate.grad is None
