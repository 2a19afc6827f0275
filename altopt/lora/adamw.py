"""AdamW for LoRA adapters, with and without preconditioning."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from altopt.lora.rule import PairRule, ScaledOptimizer, ScaledPairRule
from altopt.optim.adamw import STORAGE_DEFAULTS, AdamWRule
from altopt.optim.optimizer import RuleOptimizer
from altopt.optim.rule import Rule
from altopt.optim.state import keys_of


class _Adam(RuleOptimizer):
    _late_defaults = {**RuleOptimizer._late_defaults, **STORAGE_DEFAULTS}  # noqa: RUF012

    def _make_rules(self) -> list[Rule]:
        adamw = AdamWRule(torch_eps=False, reads_lr_ratio=True)
        return [(ScaledPairRule if isinstance(self, ScaledOptimizer) else PairRule)(adamw), adamw]

    def reset_state(self) -> None:
        """Zero the moments and the step counts."""
        self._survey()
        for slot in self.slots():
            if state := self.state.get(slot.param):
                for key in state.keys() & keys_of(self.layout_of(slot)):
                    state[key] = state[key].zero_() if isinstance(state[key], Tensor) else 0


class AdamWr(_Adam, ScaledOptimizer):
    """`ScaledAdamW` with the research code's defaults: no bias correction, and δ = 1e-6. They need a warm-up."""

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
        state_bits: int = 32,
        stochastic_rounding: bool = True,
        backend: str = "auto",
        **torch_keywords: Any,
    ) -> None:
        adam = {"lr": lr, "betas": betas, "eps": eps, "correct_bias": correct_bias, "weight_decay": weight_decay}
        scaling = {"optimizer_reg": optimizer_reg, "number_experts": number_experts, "simultaneous": simultaneous}
        storage = {"state_bits": state_bits, "stochastic_rounding": stochastic_rounding}
        super().__init__(params, adam | scaling | storage, backend, **torch_keywords)


class ScaledAdamW(AdamWr):
    """AdamW on `(BᵀB + δI)⁻¹ gA` and `gB (AAᵀ + δI)⁻¹` (Zhang and Pilanci, 2024, arXiv 2402.02347).

        optimizer = altopt.ScaledAdamW(altopt.lora_param_groups(model), lr=1e-3)

    `optimizer_reg` is δ. `A` steps first and `B` is preconditioned by the new `A`; with `simultaneous`, by the old
    one, as in PEFT. Named parameters pair by name. A bare list pairs by position: for each layer, `number_experts`
    A's, then as many B's. Parameters in no pair get plain AdamW. `state_bits=8` keeps the moments in 8 bits
    for tensors of 4,096 values or more, or as many as the group key `min_8bit_size` says.

    It differs from `AdamWr` only in its defaults, and inherits that class's attribute `number_experts`. A smaller δ
    learns more slowly than AdamW at AdamW's rate. `eps` meets the preconditioned gradient before bias correction, so
    in the first step its default acts as torch's 1e-8 does.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-10,
        correct_bias: bool = True,
        optimizer_reg: float = 3.0,
        *,
        weight_decay: float = 0.0,
        number_experts: int | None = None,
        simultaneous: bool = False,
        state_bits: int = 32,
        stochastic_rounding: bool = True,
        backend: str = "auto",
        **torch_keywords: Any,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            correct_bias,
            optimizer_reg,
            weight_decay=weight_decay,
            number_experts=number_experts,
            simultaneous=simultaneous,
            state_bits=state_bits,
            stochastic_rounding=stochastic_rounding,
            backend=backend,
            **torch_keywords,
        )


class AdamW(_Adam):
    """The research code's baseline for `AdamWr`: the same defaults and kernels, with no preconditioning."""

    _algorithm = "lora_adamw"
    _other_algorithms = {"adamw": {}}  # noqa: RUF012

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        correct_bias: bool = False,
        *,
        weight_decay: float = 0.0,
        state_bits: int = 32,
        stochastic_rounding: bool = True,
        backend: str = "auto",
        **torch_keywords: Any,
    ) -> None:
        adam = {"lr": lr, "betas": betas, "eps": eps, "correct_bias": correct_bias, "weight_decay": weight_decay}
        storage = {"state_bits": state_bits, "stochastic_rounding": stochastic_rounding}
        super().__init__(params, adam | storage, backend, **torch_keywords)
