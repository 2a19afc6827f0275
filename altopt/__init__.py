"""Alternative ways to train PyTorch models, with compiled kernels on the hot paths."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = [
    "AdamW8bit",
    "AdamWr",
    "AltoptWarning",
    "ForwardForward",
    "GaLoreAdamW",
    "GaLoreAdamW8bit",
    "Muon",
    "PagedAdamW8bit",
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
    "low_rank_backward",
    "muon_param_groups",
    "prepare",
    "remove_moe_lora",
    "restore",
    "step_in_backward",
    "vcas",
]

if TYPE_CHECKING:
    from altopt import galore as galore
    from altopt import hf as hf
    from altopt import lightning as lightning
    from altopt import local, lora, vcas
    from altopt._warnings import AltoptWarning
    from altopt.foreign import load_foreign_state
    from altopt.galore import AdamW8bit, GaLoreAdamW, GaLoreAdamW8bit, PagedAdamW8bit, galore_param_groups
    from altopt.local import ForwardForward, SyntheticGradients
    from altopt.lora import AdamWr, ScaledAdamW, ScaledSGD, SGDr, add_moe_lora, lora_param_groups, remove_moe_lora
    from altopt.low_rank import low_rank_backward
    from altopt.muon import Muon, muon_param_groups
    from altopt.optim.in_backward import step_in_backward
    from altopt.recipes import prepare, restore
else:
    # Each method loads on first use, so a program pays for those it names. Two need their library.
    _MODULES = ("galore", "hf", "lightning", "local", "lora", "vcas")
    _NAMES = {
        "_warnings": ("AltoptWarning",),
        "foreign": ("load_foreign_state",),
        "galore": ("AdamW8bit", "GaLoreAdamW", "GaLoreAdamW8bit", "PagedAdamW8bit", "galore_param_groups"),
        "local": ("ForwardForward", "SyntheticGradients"),
        "lora": ("AdamWr", "ScaledAdamW", "ScaledSGD", "SGDr", "add_moe_lora", "lora_param_groups", "remove_moe_lora"),
        "low_rank": ("low_rank_backward",),
        "muon": ("Muon", "muon_param_groups"),
        "optim.in_backward": ("step_in_backward",),
        "recipes": ("prepare", "restore"),
    }

    def __getattr__(name: str) -> Any:
        if name in _MODULES:
            return importlib.import_module(f"altopt.{name}")
        for home, names in _NAMES.items():
            if name in names:
                return globals().setdefault(name, getattr(importlib.import_module(f"altopt.{home}"), name))
        raise AttributeError(f"module 'altopt' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
