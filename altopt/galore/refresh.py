"""When a weight's basis is recomputed, and from what."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from altopt.galore import subspace
from altopt.galore.geometry import BASIS_KEYS, projected_geometry
from altopt.kernels.backends import Backend, select_backend
from altopt.kernels.plan import batches
from altopt.kernels.precision import full_precision
from altopt.kernels.random import refresh_seed
from altopt.optim.collectives import Share, gather_now
from altopt.optim.shards import local, shard_of
from altopt.optim.slots import Slot
from altopt.optim.state import State

_BATCH_VALUES = 1 << 25  # A batch is a copy.


class _Matrix(NamedTuple):
    grad: Tensor
    bases: dict[bool, Tensor]
    """By side, to be overwritten."""
    method: str
    seed: int
    waiting: list[bool]
    """Of its whole stack, to be updated at `expert`."""
    expert: int = 0


def is_due(state: Mapping[str, Any], group: dict[str, Any]) -> bool:
    """Whether the next step recomputes a basis, and so needs the whole gradient."""
    return _is_scheduled(state, group) or state["waiting_count"] > 0


def _is_scheduled(state: Mapping[str, Any], group: dict[str, Any]) -> bool:
    return state.get("step", 0) % group["update_proj_gap"] == 0


def seed_of(slot: Slot, state: Mapping[str, Any], expert: int = 0) -> int:
    return refresh_seed(slot.position, int(state.get("step", 0)) + 1, expert)


def refresh(backend: str, due: Sequence[tuple[Slot, State]], undo: ExitStack) -> None:
    """Recompute the bases of these weights. `state["waiting"]` marks the matrices whose gradient was of no use."""
    alike: dict[Any, list[_Matrix]] = {}
    waiting = [_waiting(slot, state) for slot, state in due]
    for (slot, state), marks in zip(due, waiting, strict=True):
        _keep_for_undo(slot, state, undo)
        if shard_of(slot.param) and not projected_geometry(slot).stack:
            _refresh_sharded(backend, slot, state, marks)
            continue
        for each in _own_matrices(slot, state, marks):
            shapes = each.grad.shape, *((left, basis.shape) for left, basis in each.bases.items())
            alike.setdefault((each.grad.device, each.method, shapes), []).append(each)
    for (device, *_), matrices in alike.items():
        room = 0 if subspace.reading_is_free(device) else _BATCH_VALUES
        for batch in batches(matrices, [each.grad.numel() for each in matrices], room):
            _renew(select_backend(backend, device), batch)
    for (slot, state), marks in zip(due, waiting, strict=True):
        _set_waiting(slot, state, marks)


def adopt(slot: Slot, state: State, bases: dict[bool, Tensor] | None, undo: ExitStack) -> None:
    """In place of a refresh, take the whole bases that the backward pass found, or wait on if it found none."""
    _keep_for_undo(slot, state, undo)
    _store(slot, state, bases or {})
    _set_waiting(slot, state, [bases is None])


def wait_if_zeroed(slot: Slot, state: State) -> None:
    """Make a weight wait for a refresh if all of a basis is zero. It reads the host, and every process must ask."""
    geometry = projected_geometry(slot)
    if is_due(state, slot.group):
        return
    entries = torch.stack([state[BASIS_KEYS[left]].count_nonzero() for left in geometry.sides])
    if shard := shard_of(slot.param):
        torch.distributed.all_reduce(entries, group=shard.group)
    if not entries.all():
        _set_waiting(slot, state, [True] * math.prod(geometry.stack))


def whole_bases(slot: Slot, state: Mapping[str, Any]) -> dict[bool, Tensor]:
    """Those of a single matrix, by side. Every process must ask, since a sharded left basis is gathered."""
    geometry, shard = projected_geometry(slot), shard_of(slot.param)
    bases = {left: local(state[BASIS_KEYS[left]]) for left in geometry.sides}
    if shard and True in bases:
        bases[True] = gather_now(shard, Share(bases[True], geometry.height))
    return bases


def new_bases(
    backend: Backend, grads: Tensor, previous: dict[bool, Tensor], method: str, seeds: Sequence[int]
) -> subspace.Bases:
    """For a batch of fp32 gradients."""
    with full_precision(grads.device):
        if method == "svd":
            both, usable = subspace.exact_bases(grads, next(iter(previous.values())).shape[-1])
            return subspace.Bases({left: both[left] for left in previous}, usable)
        is_wide = grads.shape[1] < grads.shape[2]
        tall = subspace.Dense(backend, grads.mT if is_wide else grads)
        return subspace.fast_bases(tall, previous, seeds, is_transposed=is_wide)


def _waiting(slot: Slot, state: State) -> list[bool]:
    count = math.prod(projected_geometry(slot).stack)
    return [True] * count if count == 1 or _is_scheduled(state, slot.group) else state["waiting"].bool().tolist()


def _keep_for_undo(slot: Slot, state: State, undo: ExitStack) -> None:
    """On the host, without waiting for the device. The way back is queued behind the way there."""
    undo.callback(state.update, waiting_count=state["waiting_count"])
    for key in ("waiting", *(BASIS_KEYS[left] for left in projected_geometry(slot).sides)):
        tensor = state[key]
        is_blank = tensor.is_cpu and not state["step"] and not tensor.any()
        undo.callback(
            tensor.copy_, torch.zeros(()) if is_blank else tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)
        )


def _own_matrices(slot: Slot, state: State, waiting: list[bool]) -> Iterator[_Matrix]:
    geometry, shard, method = projected_geometry(slot), shard_of(slot.param), slot.group["refresh"]
    grad, bases = geometry.matrices(local(slot.grad)), {left: state[BASIS_KEYS[left]] for left in geometry.sides}
    if not geometry.stack:
        yield _Matrix(grad, bases, method, seed_of(slot, state), waiting)
        return
    experts = range(len(waiting))
    for at, expert in enumerate(experts[shard.rows(len(experts))] if shard else experts):
        if waiting[expert]:
            own = {left: basis[at] for left, basis in bases.items()}
            yield _Matrix(grad[at], own, method, seed_of(slot, state, expert), waiting, expert)


def _refresh_sharded(backend: str, slot: Slot, state: State, waiting: list[bool]) -> None:
    geometry, shard, bases = projected_geometry(slot), shard_of(slot.param), whole_bases(slot, state)
    assert shard is not None
    grad = gather_now(shard, Share(geometry.matrices(local(slot.grad)), geometry.height))
    matrix = _Matrix(grad, bases, slot.group["refresh"], seed_of(slot, state), waiting)
    _renew(select_backend(backend, grad.device), [matrix])
    _store(slot, state, bases)


def _store(slot: Slot, state: State, whole: dict[bool, Tensor]) -> None:
    shard = shard_of(slot.param)
    for left, basis in whole.items():
        state[BASIS_KEYS[left]].copy_(basis[shard.rows(len(basis))] if left and shard else basis)


def _renew(backend: Backend, batch: Sequence[_Matrix]) -> None:
    first = batch[0]
    grads = (torch.stack([each.grad for each in batch]) if len(batch) > 1 else first.grad[None]).float()
    previous = {left: torch.stack([each.bases[left] for each in batch]) for left in first.bases}
    found, usable = new_bases(backend, grads, previous, first.method, [each.seed for each in batch])
    for at, each in enumerate(batch):
        each.waiting[each.expert] = not usable[at]
        for left, basis in each.bases.items() if usable[at] else ():
            basis.copy_(found[left][at])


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
