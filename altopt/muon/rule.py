"""Muon's rules for matrices, whole or projected, and AdamW as the same optimizer applies it to all else."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from altopt.kernels.plan import Plan
from altopt.low_rank.rule import Projected
from altopt.muon.momentum import MOMENTUM
from altopt.muon.step import iteration_numbers, momentum_of, plan_step
from altopt.optim.adamw import STORAGE_DEFAULTS, AdamWRule
from altopt.optim.options import check_choice, check_finite, check_flag, check_integer, check_number
from altopt.optim.rule import Operands, Rule, move_numbers
from altopt.optim.slots import Group, Slot
from altopt.optim.state import Count, Layout

ADAMW_EPS = 1e-8
_ADAMW_DEFAULTS = {"betas": (0.9, 0.999), "correct_bias": True}
_ADAMWS = {key: STORAGE_DEFAULTS[key] for key in ("percentile_clipping", "is_paged")}
NS_COEFFICIENTS, NS_STEPS = (3.4445, -4.775, 2.0315), 5
_check_bits = partial(check_choice, choices=(4, 8, 32))


def _check_coefficients(name: str, value: Any) -> None:
    if not isinstance(value, Collection) or isinstance(value, str) or len(value) != 3:
        raise ValueError(f"{name} must be three numbers, not {value!r}")
    for index, coefficient in enumerate(value):
        check_finite(f"{name}[{index}]", coefficient)


def _check_projected(group: Group) -> None:
    """A projection's polar factor has an iteration of its own, and its step has AdamW's size."""
    allowed: dict[str, tuple[Any, ...]] = {
        "ns_coefficients": (NS_COEFFICIENTS,),
        "ns_steps": (NS_STEPS,),
        "ns_dtype": (None, torch.float32, "float32"),
        "adjust_lr_fn": (None, "match_rms_adamw"),
        "residual": (False,),
        "proj_type": ("std", "reverse_std", "left", "right"),
    }
    for key, values in allowed.items():
        if (tuple(group[key]) if key == "ns_coefficients" else group.get(key, values[0])) not in values:
            raise ValueError(f"Muon does not offer {key}={group[key]!r} in a group with a rank")


class ProjectedRule(Projected):
    shared_options = ("convolution",)

    def numbers(self, group: Group, step: int) -> dict[str, float]:
        numbers = super().numbers(group, step)
        return _decaying_first(numbers) if group["use_muon"] else numbers


def _decaying_first(numbers: dict[str, float]) -> dict[str, float]:
    """Muon decays the weight before it moves it, and a `Move` afterwards."""
    keep = numbers["keep"] or 1e-20
    return numbers | {"lr": numbers["lr"] / keep, "keep": keep}


class MuonRule(Rule):
    options = {  # noqa: RUF012
        **Rule.options,
        "momentum": partial(check_number, below=1.0),
        "eps": check_number,
        "ns_coefficients": _check_coefficients,
        "ns_steps": partial(check_integer, low=0, high=99),
        "ns_dtype": partial(check_choice, choices=(None, torch.float32, torch.bfloat16, "float32", "bfloat16")),
        "adjust_lr_fn": partial(check_choice, choices=(None, "original", "match_rms_adamw")),
        "state_bits": _check_bits,
        **dict.fromkeys(("nesterov", "use_muon", "convolution", "transposed"), check_flag),
    }
    scheduled = (*Rule.scheduled, "momentum", "ns_coefficients")
    matching = ("use_muon", "convolution")
    exclusive_state = (MOMENTUM,)

    def takes(self, slot: Slot) -> bool:
        return slot.group["use_muon"] and slot.param.ndim > 1 and slot.param.numel() > 0

    def check_group(self, group: Group) -> None:
        super().check_group(group)
        for key, default in ({"embeddings": None} | (_ADAMWS if group["use_muon"] else {})).items():
            if group.get(key, default) != default:
                raise ValueError(f"Muon does not offer {key}={group[key]!r}")
        if group["use_muon"] and "rank" in group:
            _check_projected(group)
        elif "rank" in group and group.get("is_paged"):
            raise ValueError("Muon does not offer is_paged=True in a group with a rank")

    def layout(self, slot: Slot) -> Layout:
        return {"step": Count(), MOMENTUM: momentum_of(slot)}

    def numbers(self, group: Group, step: int) -> dict[str, float]:
        return _decaying_first(move_numbers(group)) | {"beta": float(group["momentum"])}

    def survey(self, optimizer: Optimizer) -> Any:
        return [iteration_numbers(group) for group in optimizer.param_groups if group["use_muon"]]

    def plan(self, plan: Plan, parameters: Sequence[Operands]) -> None:
        plan_step(plan, parameters)


class OthersRule(AdamWRule):
    options = AdamWRule.options | {"state_bits": _check_bits}
    exclusive_state = ("exp_avg",)

    def adopt_group(self, group: Group, slots: Sequence[Slot]) -> None:
        """AdamW's options are not among the defaults, where a scheduler would cycle `betas` in place of `momentum`."""
        group.update(_ADAMW_DEFAULTS | group)

    def layout(self, slot: Slot, shape: tuple[int, ...] | None = None) -> Layout:
        return super().layout(slot._replace(group=slot.group | {"state_bits": max(8, slot.group["state_bits"])}), shape)

    def numbers(self, group: Group, step: int) -> dict[str, float]:
        return super().numbers(group | {"eps": ADAMW_EPS} if group["use_muon"] else group, step)
