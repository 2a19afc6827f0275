"""AdamW on 8-bit or fp32 moments. Other rules use its moments, coefficients and jobs."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from altopt.kernels.adam.spec import AdamJob, Coefficients
from altopt.kernels.moments.spec import Moments
from altopt.kernels.plan import Plan
from altopt.kernels.update import Move
from altopt.optim.formats.base import Float32
from altopt.optim.formats.eight_bit import EightBit
from altopt.optim.optimizer import RuleOptimizer
from altopt.optim.options import check_betas, check_choice, check_flag, check_integer, check_number
from altopt.optim.percentile import HISTORY, plan_clipping
from altopt.optim.rule import Operands, Rule, move_numbers
from altopt.optim.slots import Group, Slot
from altopt.optim.staging import plan_adam
from altopt.optim.state import Count, Field, Layout, Moment

STORAGE_DEFAULTS = {"state_bits": 32, "min_8bit_size": 4096, "percentile_clipping": 100, "is_paged": False}


def bias_correction(step: Any, beta1: float, beta2: float) -> tuple[Any, Any]:
    """The factor of `M / √V`, and what `√V` is too small by. `step` is a number, or a tensor of them."""
    root = (1 - beta2**step) ** 0.5
    return root / (1 - beta1**step), root


def storage_option(group: Group, key: str) -> Any:
    return group.get(key, STORAGE_DEFAULTS[key])


class AdamWRule(Rule):
    options = {  # noqa: RUF012
        **Rule.options,
        "betas": check_betas,
        "eps": check_number,
        "correct_bias": check_flag,
        "state_bits": partial(check_choice, choices=(8, 32)),
        "min_8bit_size": partial(check_integer, low=0),
        "percentile_clipping": partial(check_integer, low=1, high=100),
        "is_paged": check_flag,
    }
    scheduled = (*Rule.scheduled, "betas", "eps")
    kept = tuple(STORAGE_DEFAULTS)
    elementwise = True

    def __init__(self, torch_eps: bool = True, reads_lr_ratio: bool = False) -> None:
        """With `torch_eps`, `eps` is added to the bias-corrected `√V`; without, to `√V`, as in galore-torch."""
        self._torch_eps, self._reads_lr_ratio = torch_eps, reads_lr_ratio

    def layout(self, slot: Slot, shape: tuple[int, ...] | None = None) -> Layout:
        """`shape` is that of the moments, if it is not the parameter's."""
        shape = tuple(slot.param.shape) if shape is None else shape
        bits, smallest, percentile, paged = (storage_option(slot.group, key) for key in STORAGE_DEFAULTS)
        format = EightBit if bits == 8 and math.prod(shape) >= smallest else Float32
        paged = paged and not slot.param.is_cpu
        return {
            "step": Count(),
            "exp_avg": Moment(shape, format(signed=True), paged),
            "exp_avg_sq": Moment(shape, format(signed=False), paged),
            "grad_norms": Field((HISTORY,), optional=True) if percentile < 100 else None,
        }

    def numbers(self, group: Group, step: int) -> dict[str, float]:
        beta1, beta2 = map(float, group["betas"])
        correction, root = bias_correction(step, beta1, beta2) if group["correct_bias"] else (1.0, 1.0)
        eps = float(group["eps"]) * (root if self._torch_eps else 1.0)
        ratio = float(group.get("lr_ratio", 1.0)) if self._reads_lr_ratio else 1.0
        return {"beta1": beta1, "beta2": beta2, "eps": eps, "correction": correction, **move_numbers(group, ratio)}

    def plan(self, plan: Plan, parameters: Sequence[Operands]) -> None:
        jobs = [adam_job(plan, each, each.grad, each.weight, each.move, each.seed.offset) for each in parameters]
        plan_adam(plan, jobs, [each.name for each in parameters])


def adam_job(plan: Plan, of: Operands, grad: Tensor, target: Tensor, move: Move | None, offset: int) -> AdamJob:
    """`offset` is that of this process's part of the moments. Clipping is planned here, so `grad` must be ready."""
    scale = plan_clipping(plan, of, grad) if "grad_norms" in of.state else None
    return AdamJob(grad, target, moments_of(of), coefficients_of(of), of.seed._replace(offset=offset), move, scale)


def moments_of(parameter: Operands) -> Moments:
    state = parameter.state
    return Moments(state["exp_avg"], state["exp_avg_sq"], state.get("exp_avg_absmax"), state.get("exp_avg_sq_absmax"))


def coefficients_of(parameter: Operands) -> Coefficients:
    return Coefficients._make(map(parameter.numbers.__getitem__, Coefficients._fields))


class AdamW(RuleOptimizer):
    """What the local methods step their blocks with."""

    _algorithm = "adamw"

    def __init__(
        self, params: ParamsT, lr: float, *, weight_decay: float = 1e-2, state_bits: int = 32, backend: str = "auto"
    ) -> None:
        adam = {"lr": lr, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": weight_decay, "correct_bias": True}
        super().__init__(
            params, adam | STORAGE_DEFAULTS | {"state_bits": state_bits, "stochastic_rounding": True}, backend
        )

    def _make_rules(self) -> list[Rule]:
        return [AdamWRule()]
