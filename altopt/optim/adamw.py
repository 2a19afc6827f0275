"""AdamW on 8-bit or fp32 moments. Other rules use its moments, coefficients and jobs."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from altopt.kernels.adam.spec import AdamJob, Coefficients
from altopt.kernels.moments.spec import Moments
from altopt.kernels.plan import Plan
from altopt.kernels.update import Move
from altopt.optim.formats.base import Float32
from altopt.optim.formats.coded import EightBit
from altopt.optim.optimizer import RuleOptimizer
from altopt.optim.options import check_betas, check_choice, check_flag, check_integer, check_number
from altopt.optim.rule import Operands, Rule, move_numbers
from altopt.optim.shards import splitting_groups
from altopt.optim.slots import Group, Slot
from altopt.optim.staging import plan_adam, slab_rows
from altopt.optim.state import Count, Field, Layout, Moment

STORAGE_DEFAULTS = {"state_bits": 32, "min_8bit_size": 4096, "percentile_clipping": 100, "is_paged": False}
HISTORY = 100


def bias_correction(step: Any, beta1: float, beta2: float) -> tuple[Any, Any]:
    """The factor of `M / √V`, and what `√V` is too small by. `step` is a number, or a tensor of them."""
    root = (1 - beta2**step) ** 0.5
    return root / (1 - beta1**step), root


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
        bits, smallest, percentile, paged = (slot.group.get(key, default) for key, default in STORAGE_DEFAULTS.items())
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
    scale = _plan_clipping(plan, of, grad) if "grad_norms" in of.state else None
    return AdamJob(grad, target, moments_of(of), coefficients_of(of), of.seed._replace(offset=offset), move, scale)


def moments_of(parameter: Operands) -> Moments:
    state = parameter.state
    return Moments(state["exp_avg"], state["exp_avg_sq"], state.get("exp_avg_absmax"), state.get("exp_avg_sq_absmax"))


def coefficients_of(parameter: Operands) -> Coefficients:
    return Coefficients._make(map(parameter.numbers.__getitem__, Coefficients._fields))


class AdamW(RuleOptimizer):
    """The plain optimizer with which the local methods step their blocks."""

    _algorithm = "adamw"

    def __init__(
        self, params: ParamsT, lr: float, *, weight_decay: float = 1e-2, state_bits: int = 32, backend: str = "auto"
    ) -> None:
        adam = {"lr": lr, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": weight_decay, "correct_bias": True}
        storage = STORAGE_DEFAULTS | {"state_bits": state_bits, "stochastic_rounding": True}
        super().__init__(params, adam | storage, backend)

    def _make_rules(self) -> list[Rule]:
        return [AdamWRule()]


def _plan_clipping(plan: Plan, parameter: Operands, grad: Tensor) -> Tensor:
    """Record the gradient's norm, without a host sync. Returns the factor that clips it to the recorded percentile."""
    slot, scale, grad = parameter.slot, plan.scratch(()), grad if grad.ndim else grad.view(1)
    options = splitting_groups(slot.param), parameter.seed.step, slot.group["percentile_clipping"]
    with plan.scope():
        slab = plan.scratch((max(1, min(len(grad), slab_rows(grad))), *grad.shape[1:]))
        plan.call(_clip, grad, slab, parameter.state["grad_norms"], scale, *options, temporary_bytes=1 << 16)
    return scale


def _clip(
    grad: Tensor, slab: Tensor, history: Tensor, scale: Tensor, groups: list[Any], step: int, percentile: int
) -> None:
    """Zeros in `history` are empty places: counting them would scale the first gradients to nothing."""
    squares = [slab[: len(rows)].copy_(rows).square_().nan_to_num_(0.0, 0.0).sum() for rows in grad.split(len(slab))]
    square = torch.stack(squares).sum()
    for group in groups:
        torch.distributed.all_reduce(square, group=group)
    norm = square.sqrt().nan_to_num(posinf=torch.finfo(torch.float32).max ** 0.5)
    history[(step - 1) % HISTORY] = norm
    recorded = history.count_nonzero()
    place = (HISTORY - recorded + recorded * percentile // 100).clamp(max=HISTORY - 1)
    limit = history.sort().values.gather(0, place.view(1)).view(())
    scale.copy_(torch.where(norm > limit, limit / norm, 1.0))
