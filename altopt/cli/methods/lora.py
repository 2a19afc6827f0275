"""LoRA adapters, with and without preconditioning."""

from functools import partial
from typing import Any

import altopt
from altopt.cli.plugins import Method, Section, Setup, Training, backpropagation

_SGD_RATE = 0.3  # Unlike Adam's, it does not depend on the size of the model's weights.


def _adapters(class_name: str, setup: Setup, experts: int = 1, **options: Any) -> Training:
    """A single expert is always chosen, with a gate of 1, which is plain LoRA."""
    rank = 8 if experts == 1 else 4
    altopt.add_moe_lora(
        setup.model, "all-linear", num_experts=experts, rank=rank, top_k=min(experts, 2), alpha=2 * rank
    )
    if experts == 1:
        for name, param in setup.model.named_parameters():
            param.requires_grad_(param.requires_grad and not name.endswith(".gate"))
    lr = _SGD_RATE if class_name.endswith("SGD") else max(setup.lr / 2, 1e-3)
    return backpropagation(
        setup, getattr(altopt.lora, class_name)(altopt.lora_param_groups(setup.model), lr, **options)
    )


def _method(name: str, summary: str, class_name: str, default: bool = True, **options: Any) -> Method:
    return Method(name, summary, partial(_adapters, class_name, **options), Section.ADAPTERS, default)


METHODS = [
    _method("lora-adamw", "rank 8, plain AdamW", "AdamW"),
    _method("lora-scaled", "rank 8, preconditioned AdamW", "ScaledAdamW", optimizer_reg=1e-2),
    _method("lora-experts", "the same, 2 of 4 experts of rank 4", "ScaledAdamW", experts=4, optimizer_reg=1e-2),
    _method("lora-sgd", "rank 8, plain SGD", "SGD", default=False),
    _method("lora-scaled-sgd", "rank 8, preconditioned SGD", "ScaledSGD", default=False, optimizer_reg=1e-2),
]
