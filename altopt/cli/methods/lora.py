"""LoRA adapters, with and without preconditioning."""

import importlib.util
from functools import partial
from typing import Any

import torch
from torch import nn

import altopt
from altopt.cli.plugins import Method, Rates, Section, Setup, Training, backpropagation
from altopt.cli.tiny_model import TinyModel
from altopt.kernels.lora.spec import MAX_RANK

_ADAM_RATES = Rates(2e-3, 2e-3)
_SCALED_ADAM_RATES = Rates(2e-3, 4e-4)
_RECIPE = """\
model = peft.get_peft_model(model, peft.LoraConfig(r={rank}, lora_alpha=2 * {rank}, target_modules="all-linear"))
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr={lr}, fused=True)"""
_SGD_RATES = Rates(0.3, 0.3)  # Unlike Adam's, the rate does not depend on the size of the model's weights.


def _add_adapters(setup: Setup, experts: int = 1) -> None:
    assert setup.rank is not None
    if experts == 1 and not isinstance(setup.model, TinyModel):
        _add_peft_adapters(setup.model, setup.rank)
        return
    options: dict[str, Any] = {
        "num_experts": experts,
        "rank": setup.rank,
        "top_k": min(experts, 2),
        "alpha": 2 * setup.rank,
    }
    altopt.add_moe_lora(setup.model, "all-linear", **options)
    if experts == 1:  # A single expert is always chosen, with a gate of 1, which is plain LoRA.
        for name, param in setup.model.named_parameters():
            param.requires_grad_(param.requires_grad and not name.endswith(".gate"))


def _add_peft_adapters(model: nn.Module, rank: int) -> None:
    """LoRA as its users have it, so that its time and memory are a fair baseline."""
    if importlib.util.find_spec("peft") is None:
        raise ValueError("it needs peft: pip install 'altopt[hf]'")
    from peft import LoraConfig, get_peft_model

    transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())
    get_peft_model(
        model, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", fan_in_fan_out=transposed)
    )


def _torch_adamw(setup: Setup) -> Training:
    _add_adapters(setup)
    trained = [param for param in setup.model.parameters() if param.requires_grad]
    return backpropagation(setup, torch.optim.AdamW(trained, setup.lr, weight_decay=0.0, fused=True))


def _ours(class_name: str, setup: Setup, experts: int = 1, **options: Any) -> Training:
    _add_adapters(setup, experts)
    groups = altopt.lora_param_groups(setup.model)
    return backpropagation(setup, getattr(altopt.lora, class_name)(groups, setup.lr, **options))


_scaled_adamw = partial(_ours, "ScaledAdamW", optimizer_reg=1e-2)
_adam = partial(Method, section=Section.ADAPTERS, rates=_ADAM_RATES, rank=8)
_scaled_adam = partial(_adam, rates=_SCALED_ADAM_RATES, highest_rank=MAX_RANK)
_sgd = partial(_adam, rates=_SGD_RATES, default=False)
METHODS = [
    _adam("lora-adamw", "LoRA with torch's fused AdamW", _torch_adamw, short_list=True, recipe=_RECIPE),
    _scaled_adam("lora-scaled", "LoRA with preconditioned AdamW", _scaled_adamw, short_list=True),
    _scaled_adam("lora-experts", "the same, with 2 of 4 experts", partial(_scaled_adamw, experts=4), rank=4),
    _sgd("lora-sgd", "LoRA with plain SGD", partial(_ours, "SGD")),
    _sgd(
        "lora-scaled-sgd",
        "LoRA with preconditioned SGD",
        partial(_ours, "ScaledSGD", optimizer_reg=1e-2),
        highest_rank=MAX_RANK,
    ),
]
