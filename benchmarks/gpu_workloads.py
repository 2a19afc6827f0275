"""Weights, gradients and optimizers for the GPU benchmarks. All are made on the device, in milliseconds."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import altopt

NEVER = 10**9
Shape = tuple[int, ...]


def llama_shapes(toy: bool) -> dict[str, Shape]:
    """The three shapes in a block of Llama-7B."""
    width, hidden = (32, 88) if toy else (4096, 11008)
    return {"attention": (width, width), "up": (hidden, width), "down": (width, hidden)}


def llama_block(toy: bool) -> list[Shape]:
    attention, up, down = llama_shapes(toy).values()
    return [attention] * (1 if toy else 4) + [up] * (1 if toy else 2) + [down]


def gradient_like(weight: Tensor) -> Tensor:
    """Of size 1e-3, with singular values that fall roughly as 1/√i. A refresh of noise takes a far slower path."""
    count = min(weight.shape)
    left, right = (torch.randn(side, count, device=weight.device) for side in weight.shape)
    spectrum = torch.arange(1.0, count + 1, device=weight.device).rsqrt()
    return ((left * (1e-3 * spectrum / spectrum.norm())) @ right.T).to(weight.dtype)


def weights(shapes: Sequence[Shape], device: torch.device, dtype: torch.dtype = torch.bfloat16) -> list[nn.Parameter]:
    """With gradients."""
    params = [nn.Parameter(0.02 * torch.randn(shape, dtype=dtype, device=device)) for shape in shapes]
    for param in params:
        param.grad = gradient_like(param)
    return params


def galore_keys(toy: bool, **keys: Any) -> dict[str, Any]:
    return {"rank": 8 if toy else 128, "update_proj_gap": NEVER, "scale": 0.25} | keys


def adamw_8bit(params: Any, backend: str, toy: bool, **options: Any) -> torch.optim.Optimizer:
    """Its moments have 8 bits at toy sizes too."""
    return altopt.AdamW8bit(params, backend=backend, min_8bit_size=256 if toy else 4096, **options)


def steady_galore(groups: list[dict[str, Any]], backend: str, toy: bool, **options: Any) -> torch.optim.Optimizer:
    """GaLore past its first step, for one refresh of each shape: a step's time does not depend on the basis."""
    unnamed = [{key: value for key, value in group.items() if key != "param_names"} for group in groups]
    optimizer = adamw_8bit(groups, backend, toy, **options)
    saved = optimizer.state_dict()
    for group, saved_group in zip(unnamed, saved["param_groups"], strict=True):
        if "rank" in group:
            first, shapes = group["params"][0], list(dict.fromkeys(param.shape for param in group["params"]))
            small = adamw_8bit([group | {"params": weights(shapes, first.device, first.dtype)}], backend, toy)
            small.step()
            states = small.state_dict()["state"]
            for param, index in zip(group["params"], saved_group["params"], strict=True):
                saved["state"][index] = states[shapes.index(param.shape)]
    optimizer.load_state_dict(saved)
    return optimizer
