"""Riemannian-preconditioned optimizers for LoRA adapters, and mixture-of-experts adapters."""

from altopt.lora.adamw import AdamW, AdamWr, ScaledAdamW
from altopt.lora.balance import expert_usage, load_balancing_loss
from altopt.lora.groups import lora_param_groups
from altopt.lora.moe import add_moe_lora, remove_moe_lora
from altopt.lora.moe_files import load_moe_lora, save_moe_lora
from altopt.lora.sgd import SGD, ScaledSGD, SGDr

__all__ = [
    "SGD",
    "AdamW",
    "AdamWr",
    "SGDr",
    "ScaledAdamW",
    "ScaledSGD",
    "add_moe_lora",
    "expert_usage",
    "load_balancing_loss",
    "load_moe_lora",
    "lora_param_groups",
    "remove_moe_lora",
    "save_moe_lora",
]
