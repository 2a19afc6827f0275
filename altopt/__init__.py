"""Alternative ways to train PyTorch models, with compiled kernels on the hot paths."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from altopt import galore as galore
    from altopt import hf as hf
    from altopt import lightning as lightning
    from altopt import local as local
    from altopt import lora as lora
    from altopt import vcas as vcas
    from altopt._warnings import AltoptWarning as AltoptWarning
    from altopt.foreign import load_foreign_state as load_foreign_state
    from altopt.galore import AdamW8bit as AdamW8bit
    from altopt.galore import GaLoreAdamW as GaLoreAdamW
    from altopt.galore import GaLoreAdamW8bit as GaLoreAdamW8bit
    from altopt.galore import PagedAdamW8bit as PagedAdamW8bit
    from altopt.galore import galore_param_groups as galore_param_groups
    from altopt.head import fuse_head as fuse_head
    from altopt.local import ForwardForward as ForwardForward
    from altopt.local import SyntheticGradients as SyntheticGradients
    from altopt.lora import AdamWr as AdamWr
    from altopt.lora import ScaledAdamW as ScaledAdamW
    from altopt.lora import ScaledSGD as ScaledSGD
    from altopt.lora import SGDr as SGDr
    from altopt.lora import add_moe_lora as add_moe_lora
    from altopt.lora import lora_param_groups as lora_param_groups
    from altopt.lora import remove_moe_lora as remove_moe_lora
    from altopt.low_rank import low_rank_backward as low_rank_backward
    from altopt.muon import Muon as Muon
    from altopt.muon import muon_param_groups as muon_param_groups
    from altopt.narrow import quantize as quantize
    from altopt.optim.in_backward import step_in_backward as step_in_backward
    from altopt.recipes import prepare as prepare
    from altopt.recipes import restore as restore
else:
    # Each method loads on first use, so that a program pays only for those that it names.
    _MODULES = ("galore", "hf", "lightning", "local", "lora", "vcas")
    _NAMES = {
        "_warnings": ("AltoptWarning",),
        "foreign": ("load_foreign_state",),
        "galore": ("AdamW8bit", "GaLoreAdamW", "GaLoreAdamW8bit", "PagedAdamW8bit", "galore_param_groups"),
        "head": ("fuse_head",),
        "local": ("ForwardForward", "SyntheticGradients"),
        "lora": ("AdamWr", "ScaledAdamW", "ScaledSGD", "SGDr", "add_moe_lora", "lora_param_groups", "remove_moe_lora"),
        "low_rank": ("low_rank_backward",),
        "muon": ("Muon", "muon_param_groups"),
        "narrow": ("quantize",),
        "optim.in_backward": ("step_in_backward",),
        "recipes": ("prepare", "restore"),
    }
    # A star import leaves out `hf` and `lightning`, which need their libraries.
    __all__ = ["local", "lora", "vcas"] + [name for names in _NAMES.values() for name in names]

    def __getattr__(name: str) -> Any:
        if name in _MODULES:
            return importlib.import_module(f"altopt.{name}")
        for home, names in _NAMES.items():
            if name in names:
                return globals().setdefault(name, getattr(importlib.import_module(f"altopt.{home}"), name))
        raise AttributeError(f"module 'altopt' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
