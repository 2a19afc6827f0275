"""The scaled LoRA step beside PEFT's and torch's fused AdamW, and the expert layer beside a loop over experts."""

import pytest
import torch
from torch import nn

import altopt
from altopt.lora.experts import ExpertAdapters

# (in, out) of the seven linear layers in a block.
SMOLLM2_135M = [(576, 576), (576, 192), (576, 192), (576, 576), (576, 1536), (576, 1536), (1536, 576)]
LLAMA_7B = [(4096, 4096)] * 4 + [(4096, 11008), (4096, 11008), (11008, 4096)]


def adapters(shapes, rank, device="cpu"):
    """Only the adapters of a PEFT model, under its names, with gradients; the same at each call."""
    torch.manual_seed(0)

    def layer(inputs, outputs):
        return nn.ModuleDict({"default": nn.Linear(inputs, outputs, bias=False, device=device)})

    model = nn.ModuleList(nn.ModuleDict({"lora_A": layer(n, rank), "lora_B": layer(rank, m)}) for n, m in shapes)
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    return model


def peft_step(model, **options):
    optimizer = pytest.importorskip("peft.optimizers").create_riemannian_optimizer(
        model, torch.optim.AdamW, lr=1e-3, fused=True, **options
    )
    # It overwrites the gradients, which would shrink step by step into slow subnormals, so they are put back.
    grads = [param.grad for param in model.parameters()]
    fresh = [grad.clone() for grad in grads]
    return lambda: (optimizer.step(), torch._foreach_copy_(grads, fresh))


def time_steps(side_by_side, shapes, rank, device):
    contenders = {
        "altopt": altopt.ScaledAdamW(altopt.lora_param_groups(adapters(shapes, rank, device))).step,
        "fused AdamW": torch.optim.AdamW(adapters(shapes, rank, device).parameters(), fused=True).step,
        "PEFT": peft_step(adapters(shapes, rank, device)),
    }
    side_by_side.time(contenders, warmup=2, device=device)
    side_by_side.figure("PEFT / fused AdamW", side_by_side.ratio("PEFT", "fused AdamW"))
    return side_by_side.ratio("altopt", "fused AdamW")


def test_bar_step_of_210_adapters(side_by_side, toy, device):
    ratio = time_steps(side_by_side, SMOLLM2_135M * (1 if toy else 30), 16, device)
    side_by_side.bar("time / fused AdamW", ratio, at_most=1.5)


def test_step_while_b_is_ill_conditioned(side_by_side, toy):
    """As in the first steps from `B = 0`: the CPU kernel then preconditions A in fp64."""
    ours, theirs = (adapters(SMOLLM2_135M * (1 if toy else 30), 16) for _ in range(2))
    with torch.no_grad():
        for layer in ours:
            b = layer["lora_B"]["default"].weight
            b += 10 * torch.randn(len(b), 1)
    optimizer = altopt.ScaledAdamW(altopt.lora_param_groups(ours))
    fused = torch.optim.AdamW(theirs.parameters(), fused=True)
    side_by_side.time({"altopt": optimizer.step, "fused AdamW": fused.step}, warmup=2)


@pytest.mark.parametrize("rank", [4, 8, 32, 64])
def test_step_at_other_ranks(side_by_side, toy, device, rank):
    time_steps(side_by_side, SMOLLM2_135M * (1 if toy else 30), rank, device)


def test_bar_step_of_1120_experts(side_by_side, toy, device):
    """Twenty experts on each linear layer of eight blocks, each with its own two tensors."""
    ratio = time_steps(side_by_side, SMOLLM2_135M * (1 if toy else 160), 4, device)
    side_by_side.bar("time / fused AdamW", ratio, at_most=1.5)


def test_step_of_1120_packed_experts(side_by_side, toy, device):
    """The same experts as `add_moe_lora` holds them, in 112 tensors, which also spares fused AdamW its overhead."""

    def groups():
        model = nn.ModuleList(nn.Linear(*shape) for shape in SMOLLM2_135M * (1 if toy else 8))
        altopt.add_moe_lora(model, "all-linear", num_experts=20, rank=4, top_k=10)
        factors = altopt.lora_param_groups(model)[:1]
        for param in factors[0]["params"]:
            param.grad = torch.randn_like(param)
        return factors

    fused = torch.optim.AdamW(groups(), fused=True)
    side_by_side.time({"altopt": altopt.ScaledAdamW(groups()).step, "fused AdamW": fused.step}, warmup=2)


def loop_over_experts(x, gate, a_factors, b_factors, top_k, scale):
    """The usual way: each expert takes the tokens that chose it."""
    top, chosen = (x @ gate.T).topk(top_k)
    weights = top.softmax(1) * scale
    out = x.new_zeros(len(x), len(b_factors[0]))
    for expert, (a, b) in enumerate(zip(a_factors, b_factors, strict=True)):
        tokens, places = torch.where(chosen == expert)
        out.index_add_(0, tokens, (x.index_select(0, tokens) @ a.T * weights[tokens, places, None]) @ b.T)
    return out


@pytest.mark.parametrize("tokens", [128, 512, 2048])
def test_bar_expert_layer(side_by_side, toy, tokens):
    layer = ExpertAdapters(576, 576, num_experts=20, rank=4, top_k=10, alpha=8, dropout=0.0, riemannian=True)
    nn.init.normal_(layer.lora_B, std=0.02)
    a_factors, b_factors = ([nn.Parameter(each.clone()) for each in p.detach()] for p in (layer.lora_A, layer.lora_B))
    x = torch.randn(16 if toy else tokens, 576, requires_grad=True)
    grad = torch.randn_like(x)

    def loop():
        return loop_over_experts(x, layer.gate, a_factors, b_factors, 10, 2.0)

    torch.testing.assert_close(layer(x), loop())
    contenders = {
        "altopt": lambda: torch.autograd.grad(layer(x), [x, *layer.parameters()], grad),
        "loop": lambda: torch.autograd.grad(loop(), [x, layer.gate, *a_factors, *b_factors], grad),
    }
    side_by_side.time(contenders)
    side_by_side.bar("times faster than the loop", side_by_side.ratio("loop", "altopt"), at_least=3)


def test_bar_same_update_as_peft(side_by_side, toy):
    ours, theirs, start = (adapters(SMOLLM2_135M * (1 if toy else 4), 16) for _ in range(3))
    options = {"eps": 1e-12, "weight_decay": 0.01}
    groups = altopt.lora_param_groups(ours)
    optimizer = altopt.ScaledAdamW(groups, optimizer_reg=1e-2, simultaneous=True, **options)
    steps = {"altopt": optimizer.step, "PEFT": peft_step(theirs, **options)}
    for seed in range(10):
        for model, step in zip((ours, theirs), steps.values(), strict=True):
            torch.manual_seed(seed)
            for param in model.parameters():
                param.grad.normal_()
            step()
    found, expected, before = (nn.utils.parameters_to_vector(m.parameters()).detach() for m in (ours, theirs, start))
    side_by_side.time(steps, seconds=0.1)
    difference = float((found - expected).norm() / (expected - before).norm())
    side_by_side.bar("relative difference of 10 updates", difference, at_most=1e-3)


def time_llama_7b_step(side_by_side, toy, device, backend, peer, peer_step):
    """Returns our time over the peer's. `peer_step(model)` returns its step."""
    ours, theirs = (adapters([(64, 96)] if toy else LLAMA_7B * 32, 16, device) for _ in range(2))
    optimizer = altopt.ScaledAdamW(altopt.lora_param_groups(ours), backend=backend)
    side_by_side.time({"altopt": optimizer.step, peer: peer_step(theirs)}, warmup=1 if toy else 3, device=device)
    return side_by_side.ratio("altopt", peer)


@pytest.mark.gpu(stage="steps", family="lora")
def test_bar_step_of_llama_7b_adapters(side_by_side, toy, device, backend):
    def fused_step(model):
        return torch.optim.AdamW(model.parameters(), fused=True).step

    ratio = time_llama_7b_step(side_by_side, toy, device, backend, "fused AdamW", fused_step)
    side_by_side.bar("time / fused AdamW", ratio, at_most=2)


@pytest.mark.gpu(family="lora")
def test_bar_llama_7b_adapters_beside_peft(side_by_side, toy, device, backend):
    ratio = time_llama_7b_step(side_by_side, toy, device, backend, "PEFT", peft_step)
    side_by_side.bar("times faster than PEFT", 1 / ratio, at_least=20)
