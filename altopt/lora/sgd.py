"""SGD for LoRA adapters, with and without preconditioning."""

from typing import Any

from torch.optim.optimizer import ParamsT

from altopt._warnings import warn
from altopt.lora.rule import PairRule, ScaledOptimizer, ScaledPairRule
from altopt.optim.optimizer import RuleOptimizer
from altopt.optim.rule import Rule
from altopt.optim.sgd import SgdRule


class SGDr(ScaledOptimizer):
    """`ScaledSGD` with the research code's δ = 1e-6, at which `A` moves by up to a million times its gradient."""

    _algorithm = "scaled_sgd"

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        *,
        optimizer_reg: float = 1e-6,
        weight_decay: float = 0.0,
        number_experts: int | None = None,
        stochastic_rounding: bool = True,
        backend: str = "auto",
        **keywords: Any,
    ) -> None:
        defaults: dict[str, Any] = {"lr": lr, "weight_decay": weight_decay, "stochastic_rounding": stochastic_rounding}
        defaults |= {"optimizer_reg": optimizer_reg, "number_experts": number_experts}
        super().__init__(params, defaults, backend, **_without_adams(keywords, self))

    def _make_rules(self) -> list[Rule]:
        return [ScaledPairRule(sgd := SgdRule()), sgd]


class ScaledSGD(SGDr):
    """SGD on `(BᵀB + δI)⁻¹ gA` and `gB (AAᵀ + δI)⁻¹`, both from the old factors (Zhang and Pilanci, 2024).

        optimizer = altopt.ScaledSGD(altopt.lora_param_groups(model), lr=0.1)

    `optimizer_reg` is δ, and parameters pair as in `ScaledAdamW`. `maximize` and torch's hints are taken. Adam's
    keywords, which research scripts pass to every optimizer, are ignored with a warning. There is no momentum.

    It differs from `SGDr` only in its default δ, at which no step is longer than plain SGD's, and inherits that
    class's attribute `number_experts`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        *,
        optimizer_reg: float = 1.0,
        weight_decay: float = 0.0,
        number_experts: int | None = None,
        stochastic_rounding: bool = True,
        backend: str = "auto",
        **keywords: Any,
    ) -> None:
        super().__init__(
            params,
            lr,
            optimizer_reg=optimizer_reg,
            weight_decay=weight_decay,
            number_experts=number_experts,
            stochastic_rounding=stochastic_rounding,
            backend=backend,
            **keywords,
        )


class SGD(RuleOptimizer):
    """The research code's baseline for `SGDr`: the same defaults and kernels, with no preconditioning."""

    _algorithm = "lora_sgd"

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        *,
        weight_decay: float = 0.0,
        stochastic_rounding: bool = True,
        backend: str = "auto",
        **keywords: Any,
    ) -> None:
        defaults: dict[str, Any] = {"lr": lr, "weight_decay": weight_decay, "stochastic_rounding": stochastic_rounding}
        super().__init__(params, defaults, backend, **_without_adams(keywords, self))

    def _make_rules(self) -> list[Rule]:
        return [PairRule(sgd := SgdRule()), sgd]


def _without_adams(keywords: dict[str, Any], optimizer: RuleOptimizer) -> dict[str, Any]:
    """Any other keyword, such as `momentum`, would change the step, and is left for the constructor to refuse."""
    if ignored := [key for key in keywords if key in ("betas", "eps", "correct_bias")]:
        warn(f"{type(optimizer).__name__} has no use for {', '.join(ignored)}, and ignores them")
    return {key: value for key, value in keywords.items() if key not in ignored}
