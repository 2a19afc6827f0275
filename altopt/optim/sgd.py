"""Plain SGD, with decoupled decay."""

from collections.abc import Sequence

from altopt.kernels.plan import Plan
from altopt.kernels.sgd.spec import SgdJob
from altopt.optim.rule import Operands, Rule, move_numbers
from altopt.optim.slots import Group, Slot
from altopt.optim.staging import plan_moves
from altopt.optim.state import Count, Layout


class SgdRule(Rule):
    elementwise = True

    def layout(self, slot: Slot) -> Layout:
        return {"step": Count()}

    def numbers(self, group: Group, step: int) -> dict[str, float]:
        return move_numbers(group, float(group.get("lr_ratio", 1.0)))

    def plan(self, plan: Plan, parameters: Sequence[Operands]) -> None:
        jobs = [SgdJob(each.grad, each.weight, each.seed, each.move) for each in parameters]
        plan_moves(plan, jobs, [each.name for each in parameters])
