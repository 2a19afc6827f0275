"""The groups of a state dict: plain values, and labels that say what the state is."""

import copy
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from altopt.optim.slots import Group

FORMAT_VERSION = 2
USER_KEYS = "user_state_keys"
"""This key lists those that the user added to the state of a group's parameters. Any other unknown key is damage."""
DEVICE_HINT = "device_hint"
_NEVER_LOADED = ("params", "param_names", "algorithm", "format_version", USER_KEYS, DEVICE_HINT)


def plain(value: Any) -> Any:
    """Python's own types for those of NumPy and of configuration libraries, which `weights_only` refuses."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, torch.dtype):  # torch.distributed.checkpoint cannot gather one.
        return str(value).removeprefix("torch.")
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return (tuple if isinstance(value, tuple) else list)(map(plain, value))
    return value


def saved_group(group: Group, late_defaults: Mapping[str, Any], always: Collection[str]) -> Group:
    """`dcp.load` demands each key that the loading optimizer saves, and skips all others in silence.

    So a key that is younger than format 1 is left out while it has its default, and is otherwise named in the label.
    """
    changed = [key for key, default in late_defaults.items() if group.get(key, default) != default]
    omitted = late_defaults.keys() - {*changed, *always}
    saved = {key: plain(value) for key, value in group.items() if key not in omitted}
    return saved | {"algorithm": "+".join([group["algorithm"], *changed])}


def check_format_version(version: Any, newest: int, subject: object = "the state") -> None:
    if version not in range(1, newest + 1):
        raise ValueError(f"{subject} has format version {version}, this altopt reads up to {newest}: upgrade it")


def groups_in(state_dict: Any, live_groups: list[Group]) -> list[Group]:
    """The saved groups, if the state dict is altopt's, and of this algorithm."""
    groups = state_dict.get("param_groups") if isinstance(state_dict, Mapping) else None
    if not isinstance(groups, list | tuple) or not isinstance(state_dict.get("state"), Mapping):
        raise ValueError("this is not an optimizer's state dict: it needs the keys 'state' and 'param_groups'")
    for saved in groups:
        if saved.get("format_version") is None:
            raise ValueError(
                "this state was not saved by altopt; altopt.load_foreign_state converts that of "
                "torch's AdamW and Muon, bitsandbytes and galore-torch, and altopt.hf.convert_checkpoint a Trainer's"
            )
        check_format_version(saved["format_version"], FORMAT_VERSION)
        algorithm, *changed = str(saved.get("algorithm")).split("+")
        if algorithm != live_groups[0]["algorithm"]:
            raise ValueError(f"the state is for {algorithm!r}, not {live_groups[0]['algorithm']!r}")
        if lost := [key for key in changed if key not in saved]:
            raise ValueError(
                f"the state was saved with {lost[0]} set, but that option did not arrive. "
                "torch.distributed.checkpoint loads it only into an optimizer that was given it too"
            )
    return list(groups)


def entries_in(state_dict: Mapping[str, Any]) -> dict[Any, Any]:
    """The saved state, under the keys that its groups list. `dcp_to_torch_save` and JSON turn those into strings."""
    listed = {str(key): key for saved in state_dict["param_groups"] for key in saved["params"]}
    entries = {listed.get(str(key), key): entry for key, entry in state_dict["state"].items()}
    unlisted = {str(key): entry for key, entry in entries.items() if str(key) not in listed}
    if strays := [key for key, entry in unlisted.items() if key.isdecimal() or _has_moments(entry)]:
        raise ValueError(f"the state has entries for parameters that are in no group: {', '.join(strays)}")
    return entries


def _has_moments(entry: Any) -> bool:
    return isinstance(entry, Mapping) and ("exp_avg" in entry or "momentum_buffer" in entry)


def merged_group(live: Group, saved: Group, matching: Collection[str], kept: Collection[str]) -> Group:
    """The live group with the saved options, but for those in `kept`. Those in `matching` must agree."""
    for key in matching:
        if saved.get(key) != live.get(key):
            raise ValueError(f"the state was saved with {key}={saved.get(key)!r}, the optimizer has {live.get(key)!r}")
    loaded = {key: copy.deepcopy(value) for key, value in saved.items() if key not in (*_NEVER_LOADED, *kept)}
    return live | loaded | {"format_version": FORMAT_VERSION}
