"""A sampled backward pass. With one seed, every backend draws the same samples and rows."""

import torch
from torch import Tensor, nn

import altopt.vcas
from altopt.cli.plugins import Check


def _gradients(backend: str, device: torch.device) -> list[Tensor]:
    blocks = (nn.Sequential(nn.LayerNorm(40), nn.Linear(40, 70), nn.GELU(), nn.Linear(70, 40)) for _ in range(2))
    model = nn.Sequential(*blocks).to(device)
    altopt.vcas.apply(model, backend=backend, seed=0).set_ratios(act=[0.5, 0.75], weight=0.5)
    loss = model(torch.randn(8, 9, 40).to(device)).square().sum()
    return list(torch.autograd.grad(loss, list(model.parameters())))


CHECKS = [Check("VCAS", _gradients)]
