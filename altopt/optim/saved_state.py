"""Checking a state dict against an optimizer before any of it is taken in."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from altopt.optim.shards import is_dtensor, local, shard_of
from altopt.optim.slots import Field, Layout, Slot

FORMAT_VERSION = 1
_NEVER_NEGATIVE = ("step", "_sq", "_absmax", "_norm", "_norms")


def plain(value: Any) -> Any:
    """`value` with Python's scalars for NumPy's, which sweeps and schedulers leave and `weights_only` refuses."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return type(value)(map(plain, value)) if type(value) in (list, tuple) else value


def check_format_version(version: Any, readable: int, subject: object = "the state") -> None:
    if version != readable:
        raise ValueError(f"{subject} has format version {version}, this altopt reads {readable}: upgrade it")


def saved_groups(state_dict: Any, live_groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The saved groups, if the state dict is altopt's, of this algorithm, and over as many parameters."""
    groups = state_dict.get("param_groups") if isinstance(state_dict, Mapping) else None
    if not isinstance(groups, list | tuple) or not isinstance(state_dict.get("state"), Mapping):
        raise ValueError("this is not an optimizer's state dict: it needs the keys 'state' and 'param_groups'")
    for saved in groups:
        version = saved.get("format_version")
        if version is None:
            raise ValueError(
                "this state was not saved by altopt; altopt.load_foreign_state converts that of "
                "torch.optim.AdamW, bitsandbytes and galore-torch"
            )
        check_format_version(version, FORMAT_VERSION)
        if saved.get("algorithm") != live_groups[0]["algorithm"]:
            raise ValueError(f"the state is for {saved.get('algorithm')!r}, not {live_groups[0]['algorithm']!r}")
    saved_sizes, live_sizes = ([len(group.get("params", ())) for group in each] for each in (groups, live_groups))
    if saved_sizes != live_sizes:
        raise ValueError(f"the state has groups of {saved_sizes} parameters, the optimizer of {live_sizes}")
    if strays := set(state_dict["state"]) - {key for saved in groups for key in saved["params"]}:
        raise ValueError(f"the state has entries for parameters that are in no group: {sorted(strays, key=str)}")
    return list(groups)


def merged_group(
    live: dict[str, Any], saved: dict[str, Any], matching: Collection[str], kept: Collection[str]
) -> dict[str, Any]:
    """The live group with the saved options, but for those in `kept`. Those in `matching` must agree."""
    for key in matching:
        if saved.get(key) != live.get(key):
            raise ValueError(f"the state was saved with {key}={saved.get(key)!r}, the optimizer has {live.get(key)!r}")
    untouched = {"params", "param_names", *kept}
    return live | {key: copy.deepcopy(value) for key, value in saved.items() if key not in untouched}


def restored_state(slot: Slot, layout: Layout, saved: Mapping[str, Any]) -> dict[str, Any]:
    """A checked copy of this process's part of `saved`, on the parameter's device."""
    if set(saved) != set(layout):
        raise ValueError(f"the saved state of {slot.name} has the keys {sorted(saved)}, not {sorted(layout)}")
    state: dict[str, Any] = {}
    for key, expected in layout.items():
        value = saved[key]
        if isinstance(expected, Field):
            state[key] = _restored_tensor(slot, key, expected, value)
        elif isinstance(value, int) and value >= 0:
            state[key] = value
        else:
            raise ValueError(f"the saved {key} of {slot.name} is {value!r}, not a count")
    return state


def _restored_tensor(slot: Slot, key: str, field: Field, value: Any) -> Tensor:
    if not isinstance(value, Tensor) or value.shape != field.shape or value.dtype != field.dtype:
        found = f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise ValueError(f"the saved {key} of {slot.name} is {found}, not {field.dtype} of shape {field.shape}")
    part, shard = local(value), shard_of(slot.param)
    if field.split and shard and not is_dtensor(value):
        part = part[shard.rows(field.shape[0])]
    if part.shape != field.local_shape(slot.param):
        raise ValueError(f"the saved {key} of {slot.name} is sharded another way; use torch.distributed.checkpoint")
    if part.is_floating_point() and not part.isfinite().all():
        raise ValueError(f"the saved {key} of {slot.name} is not finite")
    if key.endswith(_NEVER_NEGATIVE) and (part < 0).any():
        raise ValueError(f"the saved {key} of {slot.name} has negative entries")
    return part.detach().to(slot.param.device, copy=True).contiguous()
