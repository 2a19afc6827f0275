"""The rules for the two factors of an adapter. Parameters in no pair go to the plain rule that they are built on."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from altopt.kernels.plan import Plan
from altopt.lora import pairing
from altopt.lora.pairing import Pair
from altopt.lora.step import PairOperands, plan_pairs
from altopt.optim.optimizer import RuleOptimizer
from altopt.optim.options import check_flag, check_integer, check_number
from altopt.optim.rule import Operands, Rule
from altopt.optim.slots import Group, Location, Slot, slots_of
from altopt.optim.state import Count, Field, Layout, Moment

_PAIRING_KEYS = ("precondition", "number_experts", "param_names", "packed")


def _check_packed(name: str, packed: Any) -> None:
    if not isinstance(packed, dict):
        raise ValueError(f"{name!r} maps the names of A factors to their numbers of experts, in a named group")


class PairRule(Rule):
    """This rule does not precondition. Of the pairs it takes only packed experts, so that idle ones rest."""

    options = {"lr_ratio": check_number, "precondition": check_flag, "packed": _check_packed}  # noqa: RUF012
    scheduled = ("lr_ratio",)
    kept = ("packed", "precondition", "number_experts")

    def __init__(self, plain: Rule) -> None:
        self._plain = plain
        self._groups: Sequence[Group] = ()
        self._pairs: dict[int, Pair] = {}
        """The pair that each factor is in, by the factor's position."""
        self._paired_from: Any = None
        self._pairings = 0

    def find_pairs(self, optimizer: Optimizer) -> list[Pair]:
        return pairing.pairs_by_name(optimizer.param_groups, only_packed=True)

    def preconditioning(self, group: Group) -> tuple[float | None, bool]:
        """A job's `damping` and `simultaneous`, for the pairs in this group."""
        return None, True

    def survey(self, optimizer: Optimizer) -> int:
        self._groups = groups = optimizer.param_groups
        inputs = [[len(group["params"]), *map(group.get, _PAIRING_KEYS)] for group in groups]
        inputs.append([getattr(optimizer, "number_experts", None)])
        if inputs != self._paired_from:
            for group in groups:
                _check_names(group)
            self._pairs = {factor.position: pair for pair in self.find_pairs(optimizer) for factor in pair}
            self._paired_from, self._pairings = copy.deepcopy(inputs), self._pairings + 1
        return self._pairings

    def adopt_group(self, group: Group, slots: Sequence[Slot]) -> None:
        _check_names(group)

    def check_parameters(self, optimizer: Optimizer) -> None:
        self.survey(optimizer)

    def takes(self, slot: Slot) -> bool:
        return slot.position in self._pairs

    def together(self, slot: Slot) -> Sequence[Location]:
        return self._pairs[slot.position]

    def layout(self, slot: Slot) -> Layout:
        layout = dict(self._plain.layout(slot))
        experts = pairing.shape_of(self._groups, self._pairs[slot.position]).experts
        if experts > 1:  # Each counts its own steps, so rounding to 8 bits needs another count to draw from.
            rounds = any(isinstance(entry, Moment) and entry.format.block for entry in layout.values())
            layout["step"] = Field((experts,), torch.int64)
            layout["rounding_step"] = Count(optional=True) if rounds else None
        return layout

    def numbers(self, group: Group, step: int) -> dict[str, float]:
        return self._plain.numbers(group, step)

    def plan(self, plan: Plan, parameters: Sequence[Operands]) -> None:
        pairs = []
        for a, b in zip(parameters[::2], parameters[1::2], strict=True):
            groups = [factor.slot.group for factor in (a, b) if factor.grad is not None]
            if any(group.get("is_paged") or group.get("percentile_clipping", 100) < 100 for group in groups):
                raise ValueError(f"is_paged and percentile_clipping are not offered for a pair, which {a.name} is in")
            if self.preconditioning(groups[0]) != self.preconditioning(groups[-1]):
                raise ValueError(f"{a.name} and its partner, {b.name}, differ in optimizer_reg or simultaneous")
            shape = pairing.shape_of(self._groups, self._pairs[a.slot.position])
            pairs.append(PairOperands(a, b, shape, *self.preconditioning(groups[0])))
        plan_pairs(plan, pairs)


def _check_names(group: Group) -> None:
    if "param_names" in group and len(group["param_names"]) != len(group["params"]):
        raise ValueError(f"a group has {len(group['params'])} params and {len(group['param_names'])} param_names")
    if "packed" in group:
        _check_packed("packed", group["packed"] if "param_names" in group else None)
        for name, experts in group["packed"].items():
            check_integer(f"packed[{name!r}]", experts, 1)


def _check_experts(name: str, count: Any) -> None:
    if count is not None:
        check_integer(name, count, 1)


class ScaledPairRule(PairRule):
    """This rule preconditions each factor's gradient by its partner."""

    options = PairRule.options | {
        "optimizer_reg": check_number,
        "number_experts": _check_experts,
        "simultaneous": check_flag,
    }

    def preconditioning(self, group: Group) -> tuple[float | None, bool]:
        return float(group["optimizer_reg"]), bool(group.get("simultaneous", True))

    def find_pairs(self, optimizer: Optimizer) -> list[Pair]:
        groups, experts = optimizer.param_groups, getattr(optimizer, "number_experts", None)
        _check_experts("number_experts", experts)
        pairs = pairing.pairs_by_name(groups) + pairing.pairs_by_position(groups, experts or 1)
        if not pairs:
            shown = " and ".join(slot.name for slot in slots_of(groups)[:2])
            raise ValueError(
                f"{type(optimizer).__name__} found no LoRA pair among its parameters, which begin with {shown}: pass "
                "altopt.lora_param_groups(model), parameters named lora_A and lora_B, or a list [A, B, A, B, ...]"
            )
        return pairs

    def check_parameters(self, optimizer: Optimizer) -> None:
        """`optimizer.number_experts` may yet be set, so the groups that depend on it wait for the first step."""
        groups = optimizer.param_groups
        unset = ("param_names" not in group and not group["number_experts"] for group in groups if group["params"])
        if getattr(optimizer, "number_experts", None) is None and any(unset):
            pairing.pairs_by_name(groups)
            pairing.pairs_by_position(groups, None)
        else:
            self.survey(optimizer)


class ScaledOptimizer(RuleOptimizer):
    """The base class of the two preconditioned optimizers, with the attributes that the research code's scripts set."""

    number_experts: int | None = None
    """Bare lists pair by this unless the argument is given. Set it on the class or the instance, at any time."""

    @property
    def reg(self) -> float:
        """The damping: that of the first group. Setting it sets every group's."""
        return self.param_groups[0]["optimizer_reg"]

    @reg.setter
    def reg(self, value: float) -> None:
        check_number("optimizer_reg", value)
        for group in (self.defaults, *self.param_groups):
            group["optimizer_reg"] = value

    def __getstate__(self) -> dict[str, Any]:
        # The class attribute may be unset, or another, where this is unpickled.
        return super().__getstate__() | ({"number_experts": self.number_experts} if self.number_experts else {})
