"""The projection as a rule: it takes the matrices of each group with a `rank`, and steps them by another rule."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from altopt import _compat
from altopt._warnings import warn
from altopt.kernels.plan import Plan
from altopt.kernels.precision import full_precision
from altopt.kernels.random import Seed
from altopt.low_rank.factors import Whole, projected
from altopt.low_rank.geometry import (
    BASIS_KEYS,
    GROUP_DEFAULTS,
    PROJECTION_OPTIONS,
    check_projection_options,
    geometry_in,
    geometry_of,
    projected_geometry,
)
from altopt.low_rank.gradient import Projection, projection_of
from altopt.low_rank.refresh import refresh, wait_if_zeroed
from altopt.low_rank.schedule import is_due, is_scheduled
from altopt.low_rank.search import choose_bases
from altopt.low_rank.step import Directions, plan_projected
from altopt.low_rank.tiling import Share, tiling_of
from altopt.narrow.tensor import NarrowWeight
from altopt.optim.collectives import summed
from altopt.optim.rule import Operands, Rule, move_numbers
from altopt.optim.shards import local, part_of
from altopt.optim.slots import Group, Slot, with_gradient_in_place
from altopt.optim.state import Field, Layout, Moment, State


class Projected(Rule):
    options = PROJECTION_OPTIONS
    scheduled = ("scale", "update_proj_gap", "refresh")
    matching = ("rank", "proj_type", "residual", "convolution")
    kept = ("has_matrices",)
    exclusive_state = tuple(BASIS_KEYS.values())
    shared_options: Sequence[str] = ()
    """Those of its options that the optimizer's other rules read too."""

    def __init__(self, directions: Directions) -> None:
        self._directions, self._told_of_clamping, self._has_narrow_weights = directions, False, False
        self.low_rank_pass: Callable[[], Any] = lambda: None
        """A weak reference to the handle of `low_rank_backward`, while that is on."""
        self._renewed: set[int] = set()
        """The positions of the weights whose backward pass has found new bases for this step."""
        self._last_bases: dict[int, tuple[int, int]] = {}
        """By position, the identity and version of a basis when the last step left it."""

    def takes(self, slot: Slot) -> bool:
        return geometry_of(slot) is not None

    def layout(self, slot: Slot) -> Layout:
        geometry, tiling, part = projected_geometry(slot), tiling_of(slot), part_of(slot.param)

        def split_as(entry: Any, share: Share) -> Any:
            is_split = isinstance(entry, Moment) or (isinstance(entry, Field) and entry.split)
            is_usual = part is None or share.cut.shards == (part,)
            return entry._replace(cut=share.cut) if is_split and not is_usual else entry

        norm = Field(geometry.stack, split=bool(geometry.stack), optional=True) if slot.group["residual"] else None
        layout = {**self._directions.layout(slot, geometry.projected_shape), **geometry.layout(), "residual_norm": norm}
        shares = {key: tiling.basis(left) for left, key in BASIS_KEYS.items()}
        return {key: split_as(entry, shares.get(key, tiling.thin)) for key, entry in layout.items()}

    def check_tile(self, slot: Slot) -> None:
        tiling_of(slot)

    def numbers(self, group: Group, step: int) -> dict[str, float]:
        scale = 1.0 if group["scale"] == "auto" else float(group["scale"])
        return self._directions.numbers(group, step) | move_numbers(group, scale=scale)

    def survey(self, optimizer: Optimizer) -> Any:
        return [group.get("scale") == "auto" for group in optimizer.param_groups]

    def plan(self, plan: Plan, parameters: Sequence[Operands]) -> None:
        plan_projected(plan, parameters, self._directions)

    def gradients(self, slots: list[Slot], states: Mapping[Tensor, State]) -> list[Slot]:
        """Hand the step the projections that the backward pass has left."""
        self._renewed, result, has_whole_ones = set(), [], False
        if not (handle := self.low_rank_pass()):
            return slots
        projections = [projection_of(slot[1]) for slot in slots]
        if pending := [each for each in projections if each and each.pending]:
            with torch.no_grad():
                choose_bases(pending)
        for slot, projection in zip(slots, projections, strict=True):
            if projection:
                slot = Slot(slot[0], _for_step(projection, slot, states), slot[2], slot[3], slot[4], slot[5], True)
                if projection.is_renewed:
                    self._renewed.add(slot[3])
            elif "rank" in slot[2]:
                has_whole_ones = True
            result.append(slot)
        if has_whole_ones:
            handle.check_parameters()
        return result

    def held(self, slot: Slot, state: State, total: Slot | None) -> Slot:
        """Between refreshes a window's sum is projected. One that ends in a refresh needs it whole, on the host."""
        geometry, is_steady = projected_geometry(slot), "waiting_count" in state and not is_due(state, slot.group)
        if total is not None and total.condensed and not is_steady:
            raise RuntimeError(f"the projection of {slot.name} changed in the middle of an accumulation window")
        if not is_steady or (total is not None and not total.condensed):
            return super().held(slot._replace(grad=local(slot.grad).cpu()), state, total)
        with full_precision(slot.param.device):
            tiling, gradient = tiling_of(slot), Whole(geometry.matrices(local(with_gradient_in_place(slot).grad)))
            partial = projected(gradient, tiling.tile_bases(tiling.whole_bases(geometry.bases_in(state))))
            (values,) = summed(tiling.thin.inner, [partial])
        return super().held(slot._replace(grad=values, condensed=True), state, total)

    def check_stepping_in_backward(self, groups: Sequence[Group], accumulates: bool) -> None:
        if self.low_rank_pass():
            raise ValueError(
                "step_in_backward cannot be combined with low_rank_backward, which is on; remove that first"
            )
        if accumulates:
            refuse_residual(groups, "accumulation while stepping during backward")

    def make_room(self, slot: Slot) -> None:
        refuse_residual([slot.group], "narrow weights")
        param: Any = slot.param
        geometry = projected_geometry(slot)
        param.store.make_room(geometry.basis_shape(not geometry.sides[0]))

    def after_step(self, slots: list[Slot]) -> None:
        for param, _, group, *_ in slots if self._has_narrow_weights else ():
            if type(param) is NarrowWeight:
                param.store.note_step(move_numbers(group)["keep"])

    def prepare(self, slots: list[Slot], states: list[State], backend: str, undo: ExitStack) -> list[Slot]:
        narrow = [pair for pair in zip(slots, states, strict=True) if type(pair[0][0]) is NarrowWeight]
        self._has_narrow_weights = bool(narrow)
        if not all(slot.condensed for slot, _ in narrow) and dist.is_initialized() and dist.get_world_size() > 1:
            raise RuntimeError("among several processes only low_rank_backward averages a narrow weight's gradient")
        prepared = self._refreshed(slots, states, backend, undo)
        for slot, state in narrow:  # A merge cannot be undone, so it comes last. It leaves the true values as they are.
            _follow_basis(slot, state, backend)
        return prepared

    def _refreshed(self, slots: list[Slot], states: list[State], backend: str, undo: ExitStack) -> list[Slot]:
        self._notice_zeroed_bases(slots, states)
        renewed, pairs = self._renewed, zip(slots, states, strict=True)
        due = [(slot, state) for slot, state in pairs if is_due(state, slot[2]) or slot[3] in renewed]
        if not (due := [(slot, state) for slot, state in due if slot[3] in renewed or not _only_idles(slot, state)]):
            return slots
        if turns := refresh(backend, due, undo, self._directions.follows_basis):
            self._directions.turn(backend, turns, undo)
        self._last_bases.update(_marks(slots, states))
        exact = {slot.position: new for slot, state in due if (new := _like_galore_torch(slot, state))}
        return [exact.get(slot.position, slot) for slot in slots] if exact else slots

    def _notice_zeroed_bases(self, slots: list[Slot], states: list[State]) -> None:
        """A reset that zeroes all of a state's tensors would otherwise stop the weight until its next refresh."""
        marks, known = _marks(slots, states), self._last_bases
        if not marks.items() <= known.items():
            for slot, state in zip(slots, states, strict=True):
                if known.get(slot.position, marks[slot.position]) != marks[slot.position]:
                    wait_if_zeroed(slot, state)
            known.update(marks)

    def after_load(self) -> None:
        if handle := self.low_rank_pass():
            handle.follow_groups()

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
        elif idle := [key for key in GROUP_DEFAULTS if key in group and key not in self.shared_options]:
            raise ValueError(f"a group without a 'rank' is not projected, so its {idle[0]!r} would have no effect")
        self.check_group(group)
        clamped = [slot for slot in slots if (shape := geometry_of(slot)) and shape.rank < group["rank"]]
        if clamped and not self._told_of_clamping:
            self._told_of_clamping = True
            warn(f"rank {group['rank']} is above the short side of {clamped[0].name}; such ranks are clamped to it")


def refuse_residual(groups: Sequence[Group], purpose: str) -> None:
    if any(group.get("residual") for group in groups if "rank" in group):
        raise ValueError(f"residual=True needs the whole gradient, so it cannot be combined with {purpose}")


def _follow_basis(slot: Slot, state: State, backend: str) -> None:
    param: Any = slot.param
    is_left, param.store.backend_choice = projected_geometry(slot).sides[0], backend
    rounding = Seed(slot.position, state["step"]), slot.group["stochastic_rounding"]
    param.store.follow(state[BASIS_KEYS[is_left]], is_left, state["waiting"], rounding)


def _only_idles(slot: Slot, state: State) -> bool:
    """Whether it is a stack whose backward pass has found that all its waiting experts are still idle."""
    is_stack = slot.condensed and bool(projected_geometry(slot).stack)
    return is_stack and not is_scheduled(state["step"], slot.group["update_proj_gap"])


def _for_step(projection: Projection, slot: Slot, states: Mapping[Tensor, State]) -> Tensor:
    """This process's rows of the projection, once they are known to fit the state."""
    param, group = slot[0], slot[2]
    if geometry_in(group, param) != projection.tiling.geometry or group["residual"]:
        raise ValueError(f"the projection options of {slot.name} changed while low_rank_backward was on")
    if not projection.is_renewed and projection.step is not None:
        state = states.get(param, {})
        for left, basis in projection.bases.items():
            if (now := state.get(BASIS_KEYS[left])) is not basis and not _has_the_values(now, basis):
                raise RuntimeError(
                    f"the basis of {slot.name} was replaced after its gradient had been projected; "
                    "call zero_grad() when you load or edit the optimizer's state"
                )
    return projection.values


def _has_the_values(now: Tensor | None, basis: Tensor) -> bool:
    """Only a basis that was replaced is compared, since this waits for the device."""
    return not basis.any() if now is None else torch.equal(now.to(basis), basis)


def _like_galore_torch(slot: Slot, state: State) -> Slot | None:
    """A two-sided projection with galore-torch's own rounding, for the step that takes exact bases.

    On the gradient that the bases came from, all but the diagonal is rounding, and Adam's first step scales that up:
    another order of summation moves a whole run by up to 1%.
    """
    geometry = projected_geometry(slot)
    if len(geometry.sides) == 1 or slot.group["refresh"] != "svd" or slot.condensed or part_of(slot.param):
        return None
    with full_precision(slot.param.device):
        grad = state["left_basis"].mT @ geometry.matrices(local(slot.grad)).float() @ state["right_basis"]
    return slot._replace(grad=grad.mT, condensed=True)


def _marks(slots: list[Slot], states: list[State]) -> dict[int, tuple[int, int]]:
    bases = [state["right_basis" if "right_basis" in state else "left_basis"] for state in states]
    return {slot[3]: (id(basis), _compat.version_of(basis)) for slot, basis in zip(slots, bases, strict=True)}
