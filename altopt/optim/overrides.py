"""What bitsandbytes' `GlobalOptimManager`, which its `StableEmbedding` uses too, asks for single parameters."""

import sys
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from altopt.optim.slots import Slot

WIDENED = "overridden_to_fp32"
"""A key in such a parameter's state. With it the width outlives the manager, in copies and checkpoints."""


def count_of_overrides() -> int:
    """The count changes when an override is added, which bitsandbytes allows after the optimizer is built."""
    manager = _manager()
    return len(manager.module_weight_config_triple) + sum(map(len, manager.pid2config.values())) if manager else 0


def check_overrides(slot: Slot) -> None:
    for key, value in _overrides(slot.param).items():
        if key != "optim_bits" or value not in (32, slot.group.get("state_bits")):
            raise ValueError(
                f"bitsandbytes' GlobalOptimManager sets {key}={value!r} for {slot.name}, but altopt takes only "
                "optim_bits=32 from there; remove the override, and give the parameter a group of its own"
            )


def widened(slot: Slot, state: Mapping[str, Any]) -> Slot:
    """The slot, with a group of its own if an override asks for fp32 state, or has asked before."""
    asked = slot.group.get("state_bits", 32) != 32 and _overrides(slot.param).get("optim_bits") == 32
    return slot._replace(group=slot.group | {"state_bits": 32, WIDENED: True}) if asked or WIDENED in state else slot


def _overrides(param: Tensor) -> dict[str, Any]:
    if not (manager := _manager()):
        return {}
    by_module = manager.module_weight_config_triple
    configs = [config for owner, name, config in by_module if getattr(owner, name, None) is param]
    return dict(ChainMap(*configs, manager.pid2config.get(id(param), {})))


def _manager() -> Any:
    """The manager, or None unless the user has imported bitsandbytes."""
    module = sys.modules.get("bitsandbytes.optim")
    return module and module.GlobalOptimManager.get_instance()
