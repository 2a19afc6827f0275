"""AdamW for LoRA adapters, with and without preconditioning."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from altopt._warnings import warn
from altopt.kernels.lora.spec import FactorRule
from altopt.lora.base import AdapterOptimizer
from altopt.lora.scaled import ScaledOptimizer
from altopt.optim.options import check_betas, check_flag, check_number


class _Adam(AdapterOptimizer):
    _moments = ("exp_avg", "exp_avg_sq")

    def reset_state(self) -> None:
        """Zero the moments and the step counts."""
        for state in self.state.values():
            for key, value in state.items():
                state[key] = value.zero_() if isinstance(value, Tensor) else 0

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        check_betas(group["betas"])
        check_number("eps", group["eps"])
        check_flag("correct_bias", group["correct_bias"])
        check_flag("simultaneous", group.get("simultaneous", False))

    def _rule(self, group: dict[str, Any]) -> FactorRule:
        beta1, beta2 = map(float, group["betas"])
        eps, correct_bias = float(group["eps"]), bool(group["correct_bias"])
        return super()._rule(group)._replace(beta1=beta1, beta2=beta2, eps=eps, correct_bias=correct_bias)


class ScaledAdamW(_Adam, ScaledOptimizer):
    """AdamW on `(BᵀB + δI)⁻¹ gA` and `gB (AAᵀ + δI)⁻¹` (Zhang and Pilanci, 2024, arXiv 2402.02347).

        optimizer = altopt.ScaledAdamW(altopt.lora_param_groups(model), lr=1e-3)

    `optimizer_reg` is δ. `A` steps first and `B` is preconditioned by the new `A`; with `simultaneous`, by the old
    one, as in PEFT. Named parameters pair by name. A bare list pairs by position: for each layer, `number_experts`
    A's, then as many B's. Parameters in no pair get plain AdamW.
    """

    _algorithm = "scaled_adamw"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        correct_bias: bool = False,
        optimizer_reg: float = 1e-6,
        *,
        weight_decay: float = 0.0,
        number_experts: int | None = None,
        simultaneous: bool = False,
        stochastic_rounding: bool = True,
        backend: str = "auto",
    ) -> None:
        adam = {"lr": lr, "betas": betas, "eps": eps, "correct_bias": correct_bias, "weight_decay": weight_decay}
        scaling = {"optimizer_reg": optimizer_reg, "number_experts": number_experts, "simultaneous": simultaneous}
        super().__init__(params, adam | scaling | {"stochastic_rounding": stochastic_rounding}, backend)


class AdamW(_Adam):
    """The baseline for `ScaledAdamW`: the same defaults and kernels, with no preconditioning."""

    _algorithm = "lora_adamw"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        correct_bias: bool = False,
        optimizer_reg: float | None = None,
        *,
        weight_decay: float = 0.0,
        stochastic_rounding: bool = True,
        backend: str = "auto",
    ) -> None:
        if optimizer_reg is not None:
            warn("altopt.lora.AdamW does not precondition, so it ignores optimizer_reg; ScaledAdamW uses it")
        adam = {"lr": lr, "betas": betas, "eps": eps, "correct_bias": correct_bias, "weight_decay": weight_decay}
        super().__init__(params, adam | {"stochastic_rounding": stochastic_rounding}, backend)


AdamWr = ScaledAdamW
