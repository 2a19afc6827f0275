"""Alternative ways to train PyTorch models, with compiled kernels on the hot paths."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from altopt import local, lora, vcas
from altopt._warnings import AltoptWarning
from altopt.foreign import load_foreign_state
from altopt.galore import AdamW8bit, GaLoreAdamW, GaLoreAdamW8bit, galore_param_groups, low_rank_all_reduce
from altopt.local import ForwardForward, SyntheticGradients
from altopt.lora import AdamWr, ScaledAdamW, ScaledSGD, SGDr, add_moe_lora, lora_param_groups
from altopt.optim.in_backward import step_in_backward

__all__ = [
    "AdamW8bit",
    "AdamWr",
    "AltoptWarning",
    "ForwardForward",
    "GaLoreAdamW",
    "GaLoreAdamW8bit",
    "SGDr",
    "ScaledAdamW",
    "ScaledSGD",
    "SyntheticGradients",
    "add_moe_lora",
    "galore_param_groups",
    "load_foreign_state",
    "local",
    "lora",
    "lora_param_groups",
    "low_rank_all_reduce",
    "step_in_backward",
    "vcas",
]

if TYPE_CHECKING:
    from altopt import hf as hf
else:

    def __getattr__(name: str) -> ModuleType:
        if name == "hf":  # It imports transformers, so only on first use.
            return importlib.import_module("altopt.hf")
        raise AttributeError(f"module 'altopt' has no attribute {name!r}")
