"""The rows of `altopt check`: small workloads that go through the optimizers themselves."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import altopt
from altopt.head.logits import deferring
from altopt.head.operands import Deferral


class Check(NamedTuple):
    name: str
    run: Callable[[str, torch.device], Sequence[Tensor]]
    """It is given a backend and a device, draws its inputs on the CPU, whose generator is seeded, and returns updates
    or gradients. The size of whole weights would hide an error."""
    tolerance: float = 1e-3
    """For each tensor, the largest `‖result − oracle‖ / ‖oracle‖`."""


def _updates(build: Any, backend: str, device: torch.device, dtype: Any = torch.float32, **group: Any) -> list[Tensor]:
    # These shapes project on both sides, and are no multiple of a tile.
    weights = [nn.Parameter(torch.zeros(shape, dtype=dtype, device=device)) for shape in ((150, 70), (70, 150))]
    optimizer = build([{"params": weights, **group}], lr=0.1, weight_decay=0.1, backend=backend)
    for _ in range(3):
        for weight in weights:
            weight.grad = torch.randn(weight.shape).to(weight)
        optimizer.step()
    return [weight.detach() for weight in weights]


def _lora_updates(
    build: Any, backend: str, device: torch.device, dtype: Any = torch.float32, experts: tuple[int, ...] = ()
) -> list[Tensor]:
    starts = [0.1 * torch.randn(*experts, 6, 70), torch.zeros(*experts, 45, 6)]
    factors = [nn.Parameter(start.to(device, dtype, copy=True)) for start in starts]
    optimizer = build(factors, lr=0.1, optimizer_reg=1e-2, backend=backend)
    for step in range(2):
        for factor in factors:
            factor.grad = torch.randn(factor.shape).to(device, dtype)
            if experts:
                factor.grad[step] = 0  # No token chose this expert.
        optimizer.step()
    return [factor.detach().float() - start.to(device, dtype) for factor, start in zip(factors, starts, strict=True)]


def _sampled_gradients(backend: str, device: torch.device) -> list[Tensor]:
    """With one seed, every backend draws the same samples and rows."""
    blocks = (nn.Sequential(nn.LayerNorm(40), nn.Linear(40, 70), nn.GELU(), nn.Linear(70, 40)) for _ in range(2))
    model = nn.Sequential(*blocks).to(device)
    altopt.vcas.apply(model, backend=backend, seed=0).set_ratios(act=[0.5, 0.75], weight=0.5)
    loss = model(torch.randn(8, 9, 40).to(device)).square().sum()
    return list(torch.autograd.grad(loss, list(model.parameters())))


def _head_gradients(backend: str, device: torch.device) -> list[Tensor]:
    head, hidden = nn.Linear(40, 5000).to(device), torch.randn(9, 40).to(device).requires_grad_()
    with deferring(head, Deferral(backend)):
        loss = nn.functional.cross_entropy(3 * head(hidden).tanh(), torch.randint(5000, (9,)).to(device))
    return [loss.detach(), *torch.autograd.grad(loss, [hidden, *head.parameters()])]


def _narrow_steps(bits: int, backend: str, device: torch.device) -> list[Tensor]:
    """The third step merges, and the last output comes from new codes and a pending update."""
    model, inputs = nn.Sequential(nn.Linear(70, 150), nn.Linear(150, 40)).to(device), torch.randn(64, 70).to(device)
    options = {"rank": 8, "update_proj_gap": 2, "refresh": "svd", "eps": 0.1, "target_modules": ["0"]}
    start = model.get_parameter("0.weight").detach().clone()
    optimizer = altopt.prepare(model, 0.01, method="galore_adamw", weight_bits=bits, backend=backend, **options)
    for _ in range(3):
        optimizer.zero_grad()
        model(inputs).square().sum().backward()
        optimizer.step()
    return [model.get_parameter("0.weight") - start, model(inputs)]


# A large epsilon keeps entries near zero, whose sign is a matter of rounding, from dominating the error.
_8BIT, _FP32, _SCALED = (partial(kind, eps=0.1) for kind in (altopt.AdamW8bit, altopt.GaLoreAdamW, altopt.ScaledAdamW))
CHECKS = [
    Check("AdamW, 8-bit", partial(_updates, _8BIT), 5e-3),
    Check("GaLore", partial(_updates, _FP32, rank=32)),
    Check("GaLore, 8-bit", partial(_updates, _8BIT, rank=32), 5e-3),
    Check("GaLore, 8-bit, bf16", partial(_updates, _8BIT, dtype=torch.bfloat16, rank=32), 3e-2),
    Check("GaLore, residual", partial(_updates, _FP32, rank=32, residual=True)),
    Check("LoRA, scaled AdamW", partial(_lora_updates, _SCALED)),
    Check("LoRA, scaled AdamW, bf16", partial(_lora_updates, _SCALED, dtype=torch.bfloat16), 5e-3),
    Check("LoRA, scaled SGD", partial(_lora_updates, altopt.ScaledSGD)),
    Check("LoRA, packed experts", partial(_lora_updates, _SCALED, experts=(3,))),
    Check("Muon", partial(_updates, partial(altopt.Muon, state_bits=32))),
    Check("Muon, 4-bit", partial(_updates, partial(altopt.Muon, state_bits=4)), 5e-3),
    Check("Muon, 8-bit, bf16", partial(_updates, partial(altopt.Muon, state_bits=8), dtype=torch.bfloat16), 3e-2),
    Check("Muon, projected", partial(_updates, partial(altopt.Muon, state_bits=8), rank=32), 5e-3),
    *(Check(f"Weights of {bits} bits", partial(_narrow_steps, bits), 5e-3) for bits in (4, 8)),
    Check("VCAS", _sampled_gradients),
    Check("The fused head", _head_gradients),
]
