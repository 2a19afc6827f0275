"""GaLore's rule: AdamW on a projection of each matrix in a group with a `rank`."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from altopt import _compat
from altopt._warnings import warn
from altopt.galore.geometry import (
    GROUP_DEFAULTS,
    PROJECTION_OPTIONS,
    check_projection_options,
    geometry_of,
    projected_geometry,
)
from altopt.galore.low_rank_gradient import projection_of
from altopt.galore.projector import Projector, projector_of
from altopt.galore.refresh import adopt, is_due, refresh, wait_if_zeroed
from altopt.galore.step import plan_projected
from altopt.kernels.backends import select_backend
from altopt.kernels.plan import Plan
from altopt.optim.adamw import AdamWRule
from altopt.optim.rule import Operands, Rule, move_numbers
from altopt.optim.shards import local, shard_of
from altopt.optim.slots import Group, Slot
from altopt.optim.state import Field, Layout, State


class GaLoreRule(Rule):
    options = PROJECTION_OPTIONS
    scheduled = ("scale", "update_proj_gap", "refresh")
    matching = ("rank", "proj_type", "residual", "convolution")
    kept = ("has_matrices",)
    exclusive_state = ("left_basis", "right_basis")
    projects = True

    def __init__(self, adamw: AdamWRule) -> None:
        self._adamw, self._told_of_clamping = adamw, False
        self._last_bases: dict[int, tuple[int, int]] = {}
        """By position, the identity and version of a basis when the last step left it."""

    def takes(self, slot: Slot) -> bool:
        return geometry_of(slot) is not None

    def layout(self, slot: Slot) -> Layout:
        geometry = projected_geometry(slot)
        norm = Field(geometry.stack, split=bool(geometry.stack), optional=True) if slot.group["residual"] else None
        return {**self._adamw.layout(slot, geometry.moment_shape), **geometry.layout(), "residual_norm": norm}

    def numbers(self, group: Group, step: int) -> dict[str, float]:
        return self._adamw.numbers(group, step) | move_numbers(group, scale=float(group["scale"]))

    def plan(self, plan: Plan, parameters: Sequence[Operands]) -> None:
        plan_projected(plan, parameters)

    def prepare(self, slots: list[Slot], states: list[State], backend: str, undo: ExitStack) -> list[Slot]:
        self._notice_zeroed_bases(slots, states)
        due, adopted = [], False
        for slot, state in zip(slots, states, strict=True):
            if slot.low_rank and (projection := projection_of(slot.param.grad)) and projection.is_renewed:
                adopt(slot, state, projection.bases, undo)
                adopted = True
            elif is_due(state, slot.group):
                if slot.low_rank:
                    adopt(slot, state, None, undo)
                else:
                    due.append((slot, state))
        refresh(backend, due, undo)
        if due or adopted:
            self._last_bases.update(_marks(slots, states))
        projected = {}
        for slot, state in due:
            geometry = projected_geometry(slot)
            if len(geometry.sides) == 2 and slot.group["refresh"] == "svd" and not shard_of(slot.param):
                grad = projector_of(geometry, state).down_like_galore_torch(local(slot.grad))
                projected[slot.position] = slot._replace(grad=grad, low_rank=True)
        return [projected.get(slot.position, slot) for slot in slots] if projected else slots

    def _notice_zeroed_bases(self, slots: list[Slot], states: list[State]) -> None:
        """A reset that zeroes all of a state's tensors would otherwise stop the weight until its next refresh."""
        marks, known = _marks(slots, states), self._last_bases
        if not marks.items() <= known.items():
            for slot, state in zip(slots, states, strict=True):
                if known.get(slot.position, marks[slot.position]) != marks[slot.position]:
                    wait_if_zeroed(slot, state)
            known.update(marks)

    def check_group(self, group: Group) -> None:
        if "rank" not in group:
            return
        group |= GROUP_DEFAULTS | group
        check_projection_options(group)
        if group.get("has_matrices") and group["params"] and all(param.ndim == 1 for param in group["params"]):
            raise ValueError(
                "the matrices of a projected group were flattened, as ZeRO and FSDP1 do; "
                "GaLore needs their shapes, and works with DDP and FSDP2 (fully_shard)"
            )

    def adopt_group(self, group: Group, slots: Sequence[Slot]) -> None:
        if "rank" in group:
            group["has_matrices"] = any(param.ndim > 1 for param in group["params"])
        elif idle := [key for key in GROUP_DEFAULTS if key in group]:
            warn(f"a group without a 'rank' is not projected, so its {', '.join(idle)} has no effect")
        self.check_group(group)
        clamped = [slot for slot in slots if (shape := geometry_of(slot)) and shape.rank < group["rank"]]
        if clamped and not self._told_of_clamping:
            self._told_of_clamping = True
            warn(f"rank {group['rank']} is above the short side of {clamped[0].name}; such ranks are clamped to it")

    def low_rank_gradient(self, slot: Slot, state: State, backend: str) -> Tensor | None:
        projector = steady_projector(slot, state)
        return projector.down(select_backend(backend, slot.param.device), local(slot.grad)) if projector else None

    def check_low_rank_gradients(self, groups: Sequence[Group], purpose: str) -> None:
        if any(group.get("residual") for group in groups if "rank" in group):
            raise ValueError(f"residual=True needs the whole gradient, so it cannot be combined with {purpose}")


def _marks(slots: list[Slot], states: list[State]) -> dict[int, tuple[int, int]]:
    bases = [state["right_basis" if "right_basis" in state else "left_basis"] for state in states]
    return {slot[3]: (id(basis), _compat.version_of(basis)) for slot, basis in zip(slots, bases, strict=True)}


def steady_projector(slot: Slot, state: dict[str, Any]) -> Projector | None:
    """None unless the next step keeps its basis and reads nothing but the projected gradient."""
    geometry = geometry_of(slot)
    if geometry is None or slot.group["residual"] or "waiting_count" not in state or is_due(state, slot.group):
        return None
    return projector_of(geometry, state)
