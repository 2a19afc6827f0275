"""Giving weights their new bases. This is the only place where a basis in the state changes."""

import math
from collections.abc import Callable, Mapping, Sequence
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
from altopt.optim.collectives import Share, gather_now, sum_whole
from altopt.optim.shards import local, shard_of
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
        waiting[slot.position][expert] = bases is None
        changes[slot.position] += [(expert, bases)] if bases else []

    for slot, state in weights:
        geometry, shard = projected_geometry(slot), shard_of(slot.param)
        if slot.condensed:
            projection = projection_of(slot.param.grad)
            take(slot, projection.bases if projection and projection.is_renewed else None)
            # There is one more try, and no third: every first micro-batch may have as few labels.
            if projection and projection.is_ill_founded and is_scheduled(state["step"], slot.group["update_proj_gap"]):
                waiting[slot.position][0] = True
            continue
        grad, bases = geometry.matrices(local(slot.grad)), whole_bases(slot, state)
        if geometry.stack:
            for at, expert in enumerate(range(geometry.stack[0])[_own_rows(slot, geometry.stack[0])]):
                own = {left: basis[at] for left, basis in bases.items()}
                matrices += [Due(slot, state, Whole(grad[at]), own, expert)] * waiting[slot.position][expert]
        elif shard:  # Only one gathered gradient is alive at a time.
            due = Due(slot, state, Whole(gather_now(shard, Share(grad, geometry.height))), bases)
            take(slot, next(new_bases(backend, [due])).bases)
            del due
        else:
            matrices.append(Due(slot, state, Whole(grad), bases))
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
        # Gathered bases and narrow weights notice a change by the version, which not every device's copy counts.
        torch.autograd.graph.increment_version([kept for kept, _ in places])


def _place(slot: Slot, state: State, expert: int, left: bool, basis: Tensor) -> tuple[Tensor, Tensor]:
    """Where a new basis goes in the state, and this process's part of it."""
    geometry, kept = projected_geometry(slot), state[BASIS_KEYS[left]]
    if geometry.stack:
        return kept[expert - _own_rows(slot, geometry.stack[0]).start], basis
    return kept, basis[_own_rows(slot, geometry.height)] if left else basis


def _turn(slot: Slot, state: State, new: list[tuple[int, Bases]]) -> Tensor:
    geometry, shard = projected_geometry(slot), shard_of(slot.param)
    (left,) = geometry.sides
    before = state[BASIS_KEYS[left]]
    if geometry.stack:
        after = before.clone()
        for expert, bases in new:
            Tensor.copy_(*_place(slot, {BASIS_KEYS[left]: after}, expert, left, bases[left]))
    else:
        after = _place(slot, state, 0, left, new[0][1][left])[1]
    with full_precision(before.device):
        turn = before.mT @ after
    if shard and geometry.mixes_rows:
        sum_whole(shard.group, [turn])
    return turn


def wait_if_zeroed(slot: Slot, state: State) -> None:
    """Make a weight wait for a refresh if all of a basis is zero. This waits for the device, and for every process."""
    geometry = projected_geometry(slot)
    if is_due(state, slot.group):
        return
    entries = torch.stack([basis.count_nonzero() for basis in geometry.bases_in(state).values()])
    if shard := shard_of(slot.param):
        torch.distributed.all_reduce(entries, group=shard.group)
    if not entries.all():
        _set_waiting(slot, state, [True] * math.prod(geometry.stack))


def whole_bases(slot: Slot, state: Mapping[str, Any]) -> Bases:
    """The bases of this process's matrices. Every process must ask, since a sharded left basis is gathered."""
    geometry, shard = projected_geometry(slot), shard_of(slot.param)
    bases = {left: local(basis) for left, basis in geometry.bases_in(state).items()}
    if shard and geometry.mixes_rows:
        bases[True] = gather_now(shard, Share(bases[True], geometry.height))
    return bases


def _own_rows(slot: Slot, rows: int) -> slice:
    return shard.rows(rows) if (shard := shard_of(slot.param)) else slice(0, rows)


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
    if (shard := shard_of(slot.param)) and projected_geometry(slot).stack:
        torch.distributed.all_reduce(state["waiting"], torch.distributed.ReduceOp.MIN, group=shard.group)
        state["waiting_count"] = int(state["waiting"].sum())
