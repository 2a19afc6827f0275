"""Rewriting a peer's state as altopt's own, for `load_state_dict` to check and take in."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from altopt._warnings import warn
from altopt.foreign.entries import Entry, entries_by_group
from altopt.foreign.files import optimizer_state_in
from altopt.foreign.matching import Order, matched
from altopt.galore.optimizer import GaLore
from altopt.low_rank.geometry import BASIS_KEYS, Geometry, geometry_of
from altopt.muon.momentum import MOMENTUM
from altopt.muon.optimizer import Muon
from altopt.muon.rule import ADAMW_EPS
from altopt.optim.optimizer import RuleOptimizer, unwrapped
from altopt.optim.slots import Slot
from altopt.optim.state import Count, Field

_SCHEDULE_OPTIONS = ("lr", "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum")
_MUON_OPTIONS = ("momentum", "nesterov", "ns_coefficients", "ns_steps", "adjust_lr_fn")
_ADAM_OPTIONS = (*_SCHEDULE_OPTIONS, "betas", "eps", "weight_decay", "correct_bias")
_PROJECTION_OPTIONS = ("update_proj_gap", "scale")


Source = str | os.PathLike[str] | Mapping[str, Any]


def load_foreign_state(
    optimizer: Optimizer, path_or_state: Source | Sequence[Source], *, order: Order | None = None
) -> None:
    """Continue from a checkpoint of torch's AdamW or Muon, bitsandbytes' `AdamW8bit` or either galore-torch AdamW.

    The moments, step counts, bases and options are taken in, or else `ValueError` says why not and the optimizer is as
    it was. No code from the file is run. Moments take the new width slab by slab, with little spare memory.

    Args:
        optimizer: `AdamW8bit` or `GaLoreAdamW`, projecting the weights that the old one did, at the same rank; or
            `Muon`, orthogonalising those that the old one did.
        path_or_state: A state dict, a file of `torch.save` that holds one, or a Trainer's checkpoint folder. A
            list of them, such as those of a Muon and the AdamW beside it, counts as one with all their groups.
        order: Needed if the two optimizers group the parameters differently, and have no names for them. Either the
            model, if each old group was in its order, or the parameters or groups that the old optimizer was given.
    """
    inner = unwrapped(optimizer)
    if not isinstance(inner, GaLore | Muon):
        raise TypeError(f"load_foreign_state loads into AdamW8bit, GaLoreAdamW or Muon, not {type(inner).__name__}")
    slots = inner.slots()
    sources: Any = path_or_state if isinstance(path_or_state, list | tuple) else [path_or_state]
    saved = [each for source in sources for each in entries_by_group(optimizer_state_in(source))]
    entries = matched(saved, slots, order)
    state = {slot.position: _state(inner, slot, entry) for slot in slots if (entry := entries[slot.param]).state}
    groups, disputed = [], set()
    for live in inner.param_groups:
        own = [slot for slot in slots if slot.group is live]
        group = live | {"params": [slot.position for slot in own], "state_bits": 32}
        saved_groups = [entries[slot.param].group for slot in own]
        rates = {each.get("initial_lr", each["lr"]) for each in saved_groups}
        if len(rates) > 1 and (rate := live.get("initial_lr", live["lr"])) not in rates:
            raise ValueError(
                f"the group of {own[0].name} was trained at the rates {sorted(rates)}, and its own is {rate}. "
                "Make the groups as they were, or give this group one of those rates"
            )
        alike = [each for each in saved_groups if ("ns_steps" in each) == bool(live.get("use_muon"))]
        if live.get("use_muon"):
            group["transposed"] = False  # torch's Muon reads every weight as it is stored.
            if any("ns_steps" not in each and each["eps"] != ADAMW_EPS for each in saved_groups):
                disputed.add("eps")
        for option in _ADAM_OPTIONS + _PROJECTION_OPTIONS * ("rank" in live) + _MUON_OPTIONS * ("ns_steps" in live):
            # In a group that mixes them, a vector's AdamW has no say in the iteration's `eps`.
            values = [each[option] for each in (alike if option == "eps" else saved_groups) if option in each]
            if any(value != values[0] for value in values):
                disputed.add(option)
            elif values:
                group[option] = values[0]
        groups.append(group)
    if disputed:
        warn(
            f"parameters of one group differ in the checkpoint's {', '.join(sorted(disputed))}; the group's own is kept"
        )
    inner.load_state_dict({"state": state, "param_groups": groups})


def _state(optimizer: RuleOptimizer, slot: Slot, entry: Entry) -> dict[str, Any]:
    if entry.is_muon != (MOMENTUM in optimizer.layout_of(slot)):
        saved, live = ("Muon", "AdamW") if entry.is_muon else ("AdamW", "Muon")
        raise ValueError(
            f"{slot.name} was trained by {saved}, but gets {live} in the optimizer. Make the groups as they were, "
            "or start this optimizer afresh from the saved weights"
        )
    _check_projection(slot, geometry := geometry_of(slot), entry)
    if entry.is_muon:
        return {"step": entry.step, MOMENTUM: entry.moment(1)}
    state: dict[str, Any] = {"step": entry.step, "exp_avg": entry.moment(1), "exp_avg_sq": entry.moment(2)}
    if geometry:
        if geometry.sides[-1]:
            state |= {key: state[key].decoded().mT for key in ("exp_avg", "exp_avg_sq")}
        state |= {BASIS_KEYS[left]: basis.detach().float() for left, basis in entry.bases().items()}
    for key, kind in optimizer.layout_of(slot).items():
        if key not in state and isinstance(kind, Field | Count):
            state[key] = torch.zeros(kind.shape, dtype=kind.dtype) if isinstance(kind, Field) else 0
    return state


def _check_projection(slot: Slot, geometry: Geometry | None, entry: Entry) -> None:
    bases = entry.bases() if entry.is_projected else {}
    saved = _described({left: basis.shape[1] for left, basis in bases.items()})
    live = _described(dict.fromkeys(geometry.sides, geometry.rank) if geometry else {})
    if saved != live:
        raise ValueError(
            f"{slot.name} is {saved} in the checkpoint, but {live} in the optimizer. Moments do not carry over to "
            "another subspace: make the groups as they were, or start this optimizer afresh from the saved weights"
        )


def _described(ranks: dict[bool, int]) -> str:
    sides = [f"on the {'left' if left else 'right'} at rank {rank}" for left, rank in sorted(ranks.items())]
    return f"projected {' and '.join(sides)}" if sides else "not projected"
