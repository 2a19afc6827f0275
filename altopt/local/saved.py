"""Checks of a saved state, all of which come before anything is loaded."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from altopt.optim.options import check_integer
from altopt.optim.saved_groups import check_format_version

FORMAT_VERSION = 2


def check_header(state: Any, live: Mapping[str, Any]) -> None:
    """Check all that does not depend on the stages, which the saved settings decide."""
    if not isinstance(state, Mapping) or "format_version" not in state or "method" not in state:
        raise ValueError("this is not the state dict of ForwardForward or SyntheticGradients")
    check_format_version(state["format_version"], FORMAT_VERSION)
    if state["method"] != live["method"]:
        raise ValueError(f"the state is for {state['method']}, not {live['method']}")
    if missing := live.keys() - set(state):
        raise ValueError(f"the state lacks {', '.join(sorted(missing))}")
    saved, keys = state["config"], live["config"].keys()
    if state["format_version"] == 1:
        keys = keys & {"synthesizer"}
    if not isinstance(saved, Mapping) or saved.keys() != keys or None in saved.values():
        raise ValueError(f"the saved config is {saved!r}, and must have a value for each of {sorted(keys)}")
    check_integer("the saved number of steps", state["steps"], 0)
    match state["loss_scale"]:
        case (float(value), int(good_steps)) if 0 < value < torch.inf and good_steps >= 0:
            pass
        case other if other is not None:
            raise ValueError(f"the saved loss scale is {other!r}, not a positive number and a count")


def check_stages(state: Mapping[str, Any], own: nn.Module, optimizer_count: int, blocks: int) -> None:
    tensors, optimizers, live = state["tensors"], state["optimizers"], own.state_dict()
    has_our_stages = isinstance(optimizers, list | tuple) and len(optimizers) == optimizer_count
    if not (has_our_stages and isinstance(tensors, Mapping) and tensors.keys() == live.keys()):
        raise ValueError(f"the state is for another number of blocks than the model's {blocks}, or blocks_per_stage")
    for name, tensor in live.items():
        if not isinstance(saved := tensors[name], Tensor) or saved.shape != tensor.shape or not saved.isfinite().all():
            raise ValueError(f"the saved {name} is not a finite tensor of shape {tuple(tensor.shape)}")
