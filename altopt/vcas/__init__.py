"""Variance-controlled adaptive sampling (Wang, Chen and Zhu, 2024, arXiv 2402.17227): a cheaper, unbiased backward."""

import importlib
from typing import TYPE_CHECKING, Any

from altopt.vcas.arguments import VcasSampleArguments
from altopt.vcas.processor import VcasModelProcessor, apply
from altopt.vcas.scheme import VcasSampleScheme

if TYPE_CHECKING:
    from altopt.hf.vcas_trainer import VcasTrainer as VcasTrainer

# Without VcasTrainer, so that a star import does not need transformers.
__all__ = ["VcasModelProcessor", "VcasSampleArguments", "VcasSampleScheme", "apply"]


def __getattr__(name: str) -> Any:
    if name == "VcasTrainer":
        return importlib.import_module("altopt.hf.vcas_trainer").VcasTrainer
    raise AttributeError(f"module 'altopt.vcas' has no attribute {name!r}")
