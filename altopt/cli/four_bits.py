"""Layers with the memory of bitsandbytes' 4-bit ones, for `plan` to trace. They compute nothing of use."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from altopt.models.kinds import is_linear

_BITS = 4 + 8 / 64 + 32 / (64 * 256)
"""Under double quantization, 64 weights share a scale of 8 bits, and 256 of those share one of 32."""


def shrink_frozen_layers(model: Any) -> None:
    """Each layer under one of PEFT's adapters, which are the layers that bitsandbytes quantizes."""
    for layer in [module.base_layer for module in model.modules() if is_linear(getattr(module, "base_layer", model))]:
        shape = layer.weight.mT.shape if isinstance(layer, nn.Linear) else layer.weight.shape
        layer.weight = nn.Parameter(torch.empty(int(shape.numel() * _BITS / 8), dtype=torch.uint8), requires_grad=False)
        layer.forward = partial(_Dequantizing.apply, shape)


class _Dequantizing(torch.autograd.Function):
    """Each pass decodes the matrix anew, and keeps nothing."""

    @staticmethod
    def forward(ctx: Any, shape: torch.Size, input: Tensor) -> Tensor:
        ctx.shape = shape
        return input @ input.new_empty(shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:  # type: ignore[override]
        return None, grad @ grad.new_empty(ctx.shape).mT
