"""A new optimizer in one file: Lion (Chen et al., 2023, arXiv 2302.06675). See docs/architecture.md.

It declares its options, its state and its step. Checkpoints, FSDP2, bf16 rounding and `step_in_backward` follow from
those. The modules that it builds on are private, so this is a pattern for contributors.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from altopt.kernels.plan import Plan
from altopt.kernels.sgd.spec import SgdJob
from altopt.optim.formats.base import Float32
from altopt.optim.optimizer import RuleOptimizer
from altopt.optim.options import check_betas
from altopt.optim.rule import Operands, Rule, move_numbers
from altopt.optim.slots import Group, Slot
from altopt.optim.staging import plan_moves
from altopt.optim.state import Count, Layout, Moment


def lion_direction(grad: Tensor, momentum: Tensor, direction: Tensor, beta1: float, beta2: float) -> None:
    """Advance the momentum and fill in the direction. It allocates nothing, so it cannot fail halfway."""
    usable = direction.copy_(grad).nan_to_num_(0.0, 0.0, 0.0)
    momentum.lerp_(usable, 1 - beta2)
    # Lion mixes the gradient with the old momentum; this share of the new one gives the same.
    usable.lerp_(momentum, beta1 / beta2).sign_()


class LionRule(Rule):
    options = {**Rule.options, "betas": check_betas}  # noqa: RUF012
    scheduled = (*Rule.scheduled, "betas")

    def check_group(self, group: Group) -> None:
        super().check_group(group)
        if not group["betas"][1]:
            raise ValueError("betas[1] must be above 0")

    def layout(self, slot: Slot) -> Layout:
        return {"step": Count(), "exp_avg": Moment(tuple(slot.param.shape), Float32(signed=True))}

    def numbers(self, group: Group, step: int) -> dict[str, float]:
        return {"beta1": float(group["betas"][0]), "beta2": float(group["betas"][1]), **move_numbers(group)}

    def plan(self, plan: Plan, parameters: Sequence[Operands]) -> None:
        for each in parameters:
            with plan.scope():  # All parameters use the same scratch in turn.
                direction, betas = plan.scratch(each.weight.shape), (each.numbers["beta1"], each.numbers["beta2"])
                plan.call(lion_direction, each.grad, each.state["exp_avg"], direction, *betas)
                plan_moves(plan, [SgdJob(direction, each.weight, each.seed, each.move)], [each.name])


class Lion(RuleOptimizer):
    _algorithm = "lion"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        **keywords: Any,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "stochastic_rounding": True}
        super().__init__(params, defaults, **keywords)

    def _make_rules(self) -> list[Rule]:
        return [LionRule()]


if __name__ == "__main__":
    torch.manual_seed(0)
    model, inputs = torch.nn.Linear(16, 1), torch.randn(256, 16)
    optimizer = Lion(model.parameters(), lr=2e-2)
    for step in range(201):
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.4f}")
