"""What the two preconditioned optimizers share: the damping, and the rules of pairing."""

from typing import Any

from torch.optim import Optimizer

from altopt.lora import pairing
from altopt.lora.pairing import Pair
from altopt.lora.rule import PairRule
from altopt.optim.optimizer import RuleOptimizer
from altopt.optim.options import check_flag, check_integer, check_number
from altopt.optim.slots import Group, slots_of


def _check_experts(name: str, count: Any) -> None:
    if count is not None:
        check_integer(name, count, 1)


class ScaledPairRule(PairRule):
    """Preconditions each factor's gradient by its partner."""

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
    """The attributes that the research code's scripts set."""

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
