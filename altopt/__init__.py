"""Alternative ways to train PyTorch models, with compiled kernels on the hot paths."""

import importlib
from typing import Any

from altopt._warnings import AltoptWarning

_HOMES = {
    "galore": ["AdamW8bit", "GaLoreAdamW8bit", "GaLoreAdamW", "galore_param_groups", "low_rank_all_reduce"],
    "lora": ["ScaledAdamW", "ScaledSGD", "AdamWr", "SGDr", "lora_param_groups", "add_moe_lora"],
    "local": ["ForwardForward", "SyntheticGradients"],
    "optim.in_backward": ["step_in_backward"],
    "foreign": ["load_foreign_state"],
}

__all__ = ["AltoptWarning"]


def __getattr__(name: str) -> Any:
    if name in ("lora", "vcas", "local", "hf"):
        return importlib.import_module(f"altopt.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"altopt.{home}"), name)
    raise AttributeError(f"module 'altopt' has no attribute {name!r}")
