"""The scaled LoRA step, through the optimizers themselves."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import altopt
from altopt.cli.plugins import Check


def _updates(
    class_name: str,
    backend: str,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    experts: tuple[int, ...] = (),
    **options: Any,
) -> list[Tensor]:
    starts = [0.1 * torch.randn(*experts, 6, 70), torch.zeros(*experts, 45, 6)]
    factors = [torch.nn.Parameter(start.to(device, dtype, copy=True)) for start in starts]
    optimizer = getattr(altopt, class_name)(factors, lr=0.1, optimizer_reg=1e-2, backend=backend, **options)
    for step in range(2):
        for factor in factors:
            factor.grad = torch.randn(factor.shape).to(device, dtype)
            if experts:
                factor.grad[step] = 0  # An expert that no token chose.
        optimizer.step()
    return [factor.detach().float() - start.to(device, dtype) for factor, start in zip(factors, starts, strict=True)]


CHECKS = [
    Check("LoRA, scaled AdamW", partial(_updates, "ScaledAdamW", eps=0.1)),
    Check("LoRA, scaled AdamW, bf16", partial(_updates, "ScaledAdamW", dtype=torch.bfloat16, eps=0.1), 5e-3),
    Check("LoRA, scaled SGD", partial(_updates, "ScaledSGD")),
    Check("LoRA, packed experts", partial(_updates, "ScaledAdamW", experts=(3,), eps=0.1, correct_bias=True)),
]
