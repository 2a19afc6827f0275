"""What the two preconditioned optimizers share: the damping, and the rules of pairing."""

from typing import Any

from altopt.lora import pairing
from altopt.lora.base import AdapterOptimizer
from altopt.lora.pairing import Pair
from altopt.optim.options import check_integer, check_number


class ScaledOptimizer(AdapterOptimizer):
    """Preconditions each factor's gradient by its partner."""

    _kept_keys = (*AdapterOptimizer._kept_keys, "number_experts")

    number_experts: int | None = None
    """For bare lists, where the argument of this name is not given. It may be set after construction."""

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

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        check_number("optimizer_reg", group["optimizer_reg"])
        if group["number_experts"] is not None:
            check_integer("number_experts", group["number_experts"], 1)

    def _pairing_depends_on(self) -> list[Any]:
        return [self.number_experts, *((len(group["params"]), group["number_experts"]) for group in self.param_groups)]

    def _find_pairs(self) -> list[Pair]:
        if self.number_experts is not None:
            check_integer("number_experts", self.number_experts, 1)
        groups = self.param_groups
        pairs = pairing.pairs_by_name(groups) + pairing.pairs_by_position(groups, self.number_experts or 1)
        if not pairs:
            shown = " and ".join(slot.name for slot in self._slots()[:2])
            raise ValueError(
                f"{type(self).__name__} found no LoRA pair among its parameters, which begin with {shown}: pass "
                "altopt.lora_param_groups(model), parameters named lora_A and lora_B, or a list [A, B, A, B, ...]"
            )
        return pairs

    def _check_pairs(self) -> None:
        groups = self.param_groups
        unset = ("param_names" not in group and not group["number_experts"] for group in groups if group["params"])
        if self.number_experts is None and any(unset):  # It may yet be set, so those groups wait for the first step.
            pairing.pairs_by_name(groups)
            pairing.pairs_by_position(groups, None)
        else:
            self._pairs()

    def _preconditioning(self, group: dict[str, Any]) -> tuple[float | None, bool]:
        return float(group["optimizer_reg"]), bool(group.get("simultaneous", True))
