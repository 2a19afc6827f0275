"""Checking a scheme's state dict before any of it is taken in."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch

from altopt.optim.saved_groups import check_format_version
from altopt.vcas.ratios import checked_ratios

FORMAT_VERSION = 3
"""Version 2 adds the key "controller", and in version 3 its curves go by shares of the items that have a gradient.

A scheme that probes has no controller, and still writes version 1.
"""


def checked_state(state: Any, keys: Collection[str], blocks: int, layers: int) -> dict[str, Any]:
    """A copy of `state`, with its generator rebuilt."""
    if not isinstance(state, Mapping) or state.get("algorithm") != "vcas":
        raise ValueError("this is not the state dict of a VcasSampleScheme")
    check_format_version(state.get("format_version"), FORMAT_VERSION)
    keys = {*keys, "controller"} if state["format_version"] > 1 else keys
    if set(state) != set(keys):
        raise ValueError(f"the saved scheme has the keys {sorted(state)}, not {sorted(keys)}")
    for key, kind in (("seed", int), ("probes", int), ("flops_ratio_sum", float), ("fixed", bool)):
        if not isinstance(state[key], kind) or (key != "seed" and not 0 <= state[key] < math.inf):
            raise ValueError(f"the saved {key} of the scheme is {state[key]!r}")
    try:
        generator = torch.Generator().set_state(state["generator"].cpu())
    except (AttributeError, RuntimeError, TypeError) as error:
        raise ValueError(f"the saved generator of the scheme is damaged: {error}") from error
    return dict(state) | {
        "s": checked_ratios("the saved s", state["s"], 1)[0],
        "act_ratio_sched": checked_ratios("the saved act_ratio_sched", state["act_ratio_sched"], blocks, rising=True),
        "w_ratio_list": checked_ratios("the saved w_ratio_list", state["w_ratio_list"], layers),
        "generator": generator,
    }
