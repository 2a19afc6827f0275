"""Giving weights their new bases. This is the only place where a basis in the state changes."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from altopt import _compat
from altopt.kernels.plan import batches
from altopt.kernels.precision import full_precision
from altopt.low_rank.factors import Whole
from altopt.low_rank.geometry import BASIS_KEYS, Bases, projected_geometry
from altopt.low_rank.gradient import projection_of
from altopt.low_rank.schedule import is_due, is_scheduled
from altopt.low_rank.search import Due, new_bases
from altopt.low_rank.tiling import Tiling, tiling_of
from altopt.optim.collectives import gathered, sum_whole
from altopt.optim.shards import local
from altopt.optim.slots import Slot
from altopt.optim.state import State

_COPIED_AT_ONCE = 1 << 22


class Turn(NamedTuple):
    """A change of a weight's one basis. A moment in the old basis, times `matrix`, is that moment in the new one."""

    slot: Slot
    state: State
    matrix: Tensor


def refresh(
    backend: str, weights: Sequence[tuple[Slot, State]], undo: ExitStack, follows: Callable[[Slot], bool]
) -> list[Turn]:
    """Give these weights the bases that their backward pass found, or else find them in their whole gradients.

    `state["waiting"]` marks the matrices whose gradient was of no use. They try again at the next step.
    Returns the turns of the weights whose moments follow their basis.
    """
    waiting = {slot.position: _waiting(slot, state) for slot, state in weights}
    matrices: list[Due] = []
    changes: dict[int, list[tuple[int, Bases]]] = {slot.position: [] for slot, _ in weights}

    def take(slot: Slot, bases: Bases | None, expert: int = 0) -> None:
        """`bases` are this process's rows."""
        waiting[slot.position][expert] = bases is None
        changes[slot.position] += [(expert, bases)] if bases else []

    for slot, state in weights:
        geometry, *_ = tiling = tiling_of(slot)
        projection = projection_of(slot.param.grad) if slot.condensed else None
        if geometry.stack:
            bases, grad = projection.bases if projection else geometry.bases_in(state), local(slot.grad)
            for at, expert in enumerate(range(geometry.stack[0])[tiling.thin.own]):
                if projection and expert in projection.renewed:
                    take(slot, {left: basis[at] for left, basis in bases.items()}, expert)
                elif not slot.condensed and waiting[slot.position][expert]:
                    own = {left: basis[at] for left, basis in bases.items()}
                    matrices.append(Due(slot, state, Whole(grad[at]), own, expert))
        elif slot.condensed:
            take(slot, projection.bases if projection and projection.is_renewed else None)
            # There is one more try, and no third: every first micro-batch may have as few labels.
            if projection and projection.is_ill_founded and is_scheduled(state["step"], slot.group["update_proj_gap"]):
                waiting[slot.position][0] = True
        elif tiling.is_split:  # Only one gathered gradient is alive at a time.
            due = Due(slot, state, Whole(_whole_gradient(slot, tiling)), tiling.whole_bases(geometry.bases_in(state)))
            found = next(new_bases(backend, [due])).bases
            take(slot, found and tiling.own_bases(found))
            del due, found
        else:
            matrices.append(Due(slot, state, Whole(geometry.matrices(local(slot.grad))), geometry.bases_in(state)))
    for renewal in new_bases(backend, matrices):
        take(renewal.due.slot, renewal.bases, renewal.due.expert)
    changed = [(slot, state, changes[slot.position]) for slot, state in weights if changes[slot.position]]
    turns = [
        Turn(slot, state, _turn(slot, state, new)) for slot, state, new in changed if state["step"] and follows(slot)
    ]
    _write(changed, undo)
    for slot, state in weights:
        if state["waiting_count"] or waiting[slot.position][0] or projected_geometry(slot).stack:
            undo.callback(state.update, waiting_count=state["waiting_count"])
            undo.callback(state["waiting"].copy_, state["waiting"].clone())
            _set_waiting(slot, state, waiting[slot.position])
    return turns


def keep_for_undo(tensors: Sequence[Tensor], undo: ExitStack) -> None:
    """Copy them to the host without waiting for the device. A copy back would be queued behind this one."""
    alike: dict[Any, list[Tensor]] = {}
    for tensor in tensors:
        if tensor.is_cpu and not tensor.any():
            undo.callback(tensor.zero_)
        else:
            alike.setdefault((tensor.device, tensor.dtype, tensor.shape), []).append(tensor)
    for same in alike.values():
        for part in batches(same, [same[0].numel()] * len(same), _COPIED_AT_ONCE):
            undo.callback(_compat.copy_each, part, list(torch.stack(part).to("cpu", non_blocking=part[0].is_cuda)))


def _write(changed: Sequence[tuple[Slot, State, list[tuple[int, Bases]]]], undo: ExitStack) -> None:
    written = [state[BASIS_KEYS[left]] for _, state, new in changed for left in new[0][1]]
    undo.callback(torch.autograd.graph.increment_version, written)
    keep_for_undo(written, undo)
    places = [
        _place(slot, state, expert, left, basis)
        for slot, state, new in changed
        for expert, bases in new
        for left, basis in bases.items()
    ]
    if places:
        _compat.copy_each([kept for kept, _ in places], [new for _, new in places])
        # A narrow weight notices a new basis by its version, which not every device's copy counts.
        torch.autograd.graph.increment_version([kept for kept, _ in places])


def _whole_gradient(slot: Slot, tiling: Tiling) -> Tensor:
    (_, height, width, *_), own = tiling.geometry, tiling.geometry.matrices(local(slot.grad))
    columns = gathered(tiling.rows, [own], [height])[0]
    return gathered(tiling.columns, [columns.mT], [width])[0].mT


def _place(slot: Slot, state: State, expert: int, left: bool, basis: Tensor) -> tuple[Tensor, Tensor]:
    """Where a new basis goes in the state, beside that basis."""
    kept = state[BASIS_KEYS[left]]
    return kept[expert - tiling_of(slot).thin.own.start] if projected_geometry(slot).stack else kept, basis


def _turn(slot: Slot, state: State, new: list[tuple[int, Bases]]) -> Tensor:
    geometry, *_ = tiling = tiling_of(slot)
    (left,) = geometry.sides
    before, after = state[BASIS_KEYS[left]], new[0][1][left]
    if geometry.stack:
        after = before.clone()
        for expert, bases in new:
            Tensor.copy_(*_place(slot, {BASIS_KEYS[left]: after}, expert, left, bases[left]))
    with full_precision(before.device):
        turn = before.mT @ after
    for group in () if geometry.stack else tiling.thin.cut.groups:
        sum_whole(group, [turn])
    return turn


def wait_if_zeroed(slot: Slot, state: State) -> None:
    """Make a weight wait for a refresh if all of a basis is zero. This waits for the device, and for every process."""
    geometry, *_ = tiling = tiling_of(slot)
    if is_due(state, slot.group):
        return
    entries = torch.stack([basis.count_nonzero() for basis in geometry.bases_in(state).values()])
    for group in tiling.thin.cut.groups:
        torch.distributed.all_reduce(entries, group=group)
    if not entries.all():
        _set_waiting(slot, state, [True] * math.prod(geometry.stack))


def _waiting(slot: Slot, state: State) -> list[bool]:
    count = math.prod(projected_geometry(slot).stack)
    are_all_due = count == 1 or is_scheduled(state["step"], slot.group["update_proj_gap"])
    return [True] * count if are_all_due else state["waiting"].bool().tolist()


def _set_waiting(slot: Slot, state: State, waiting: list[bool]) -> None:
    """The count is on the host, so that a steady step need not ask the device."""
    if len(set(waiting)) == 1:
        state["waiting"].fill_(waiting[0])  # Unlike a copy, this does not wait for the device.
    else:
        state["waiting"].copy_(torch.tensor(waiting, dtype=torch.uint8))
    state["waiting_count"] = sum(waiting)
    for group in tiling_of(slot).thin.cut.groups if projected_geometry(slot).stack else ():
        torch.distributed.all_reduce(state["waiting"], torch.distributed.ReduceOp.MIN, group=group)
        state["waiting_count"] = int(state["waiting"].sum())
