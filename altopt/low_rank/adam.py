"""AdamW's direction for a projected gradient, which is GaLore's rule."""

from collections.abc import Sequence

from altopt.kernels.adam.spec import AdamJob
from altopt.kernels.plan import Plan
from altopt.kernels.projection.spec import ProjectAdamJob, ProjectJob, project_adam
from altopt.low_rank.step import Directions, Thin
from altopt.optim.adamw import AdamWRule, adam_job
from altopt.optim.slots import Group, Slot
from altopt.optim.staging import cut_at_first_block, is_dense, plan_adam
from altopt.optim.state import Layout


class AdamDirections(Directions):
    def __init__(self, adamw: AdamWRule) -> None:
        self._adamw = adamw

    def layout(self, slot: Slot, shape: tuple[int, ...]) -> Layout:
        return self._adamw.layout(slot, shape)

    def numbers(self, group: Group, step: int) -> dict[str, float]:
        return self._adamw.numbers(group, step)

    def plan(self, plan: Plan, parts: Sequence[Thin]) -> None:
        plan_adam(plan, [_job(plan, part) for part in parts], [part.of.name for part in parts])

    def plan_fused(self, plan: Plan, parts: Sequence[tuple[ProjectJob, Thin]]) -> list[bool]:
        """Percentile clipping needs the projection's norm first, and paged or cut moments need copies."""
        jobs = {
            at: ProjectAdamJob(down, adam)
            for at, (down, part) in enumerate(parts)
            if "grad_norms" not in part.of.state
            and is_dense(plan, adam := _job(plan, part))
            and len(cut_at_first_block(adam)) == 1
        }
        project_adam.add_to(plan, list(jobs.values()), [parts[at][1].of.name for at in jobs])
        return [at in jobs for at in range(len(parts))]


def _job(plan: Plan, part: Thin) -> AdamJob:
    return adam_job(plan, part.of, part.grad, part.direction, None, part.offset)
