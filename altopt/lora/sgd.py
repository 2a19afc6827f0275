"""SGD for LoRA adapters, with and without preconditioning."""

from typing import Any

from torch.optim.optimizer import ParamsT

from altopt._warnings import warn
from altopt.lora.base import AdapterOptimizer
from altopt.lora.scaled import ScaledOptimizer


class ScaledSGD(ScaledOptimizer):
    """SGD on `(BᵀB + δI)⁻¹ gA` and `gB (AAᵀ + δI)⁻¹`, both from the old factors (Zhang and Pilanci, 2024).

        optimizer = altopt.ScaledSGD(altopt.lora_param_groups(model), lr=0.1, optimizer_reg=1e-2)

    `optimizer_reg` is δ, and parameters pair as in `ScaledAdamW`. Further keywords, which research scripts pass to
    every optimizer, are ignored with a warning.
    """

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
        **ignored: Any,
    ) -> None:
        _warn_of(ignored, self)
        defaults = {"lr": lr, "weight_decay": weight_decay, "stochastic_rounding": stochastic_rounding}
        super().__init__(params, defaults | {"optimizer_reg": optimizer_reg, "number_experts": number_experts}, backend)


class SGD(AdapterOptimizer):
    """The baseline for `ScaledSGD`: the same defaults and kernels, with no preconditioning."""

    _algorithm = "lora_sgd"

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        *,
        weight_decay: float = 0.0,
        stochastic_rounding: bool = True,
        backend: str = "auto",
        **ignored: Any,
    ) -> None:
        _warn_of(ignored, self)
        defaults = {"lr": lr, "weight_decay": weight_decay, "stochastic_rounding": stochastic_rounding}
        super().__init__(params, defaults, backend)


def _warn_of(ignored: dict[str, Any], optimizer: AdapterOptimizer) -> None:
    if ignored:
        warn(f"{type(optimizer).__name__} has no use for {', '.join(ignored)}, and ignores them")


SGDr = ScaledSGD
