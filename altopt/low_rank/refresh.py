"""When a weight's bases are recomputed, and from what.

`new_bases` finds them, whether the backward pass asks or the step does. Only `refresh` writes them to the state.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from altopt.kernels.backends import select_backend
from altopt.kernels.plan import batches
from altopt.kernels.precision import full_precision
from altopt.kernels.random import refresh_seed
from altopt.low_rank import subspace
from altopt.low_rank.factors import Gradient, Product, Whole
from altopt.low_rank.geometry import BASIS_KEYS, Bases, projected_geometry
from altopt.low_rank.gradient import projection_of
from altopt.optim.collectives import Share, gather_now
from altopt.optim.shards import local, shard_of
from altopt.optim.slots import Group, Slot
from altopt.optim.state import State

_BATCH_VALUES = 1 << 25  # A batch is a copy.
Mean = Callable[[Tensor], Tensor]
"""Averages a tensor over the processes, and may overwrite it."""


def is_due(state: Mapping[str, Any], group: Group) -> bool:
    """Whether the next step recomputes a basis."""
    return state.get("step", 0) % group["update_proj_gap"] == 0 or state["waiting_count"] > 0


class Due(NamedTuple):
    """One matrix that needs bases."""

    slot: Slot
    state: Mapping[str, Any]
    gradient: Gradient
    previous: Bases
    """Whole, on the gradient's device. They are zeros before the first refresh."""
    expert: int = 0

    @property
    def seed(self) -> int:
        return refresh_seed(self.slot.position, int(self.state.get("step", 0)) + 1, self.expert)


def new_bases(backend: str, matrices: Sequence[Due], mean: Mean | None = None) -> Iterator[tuple[Due, Bases | None]]:
    """Each matrix with its bases, or with None if its gradient is all zero or not finite. The order may change.

    With `mean`, they are the bases of all processes' mean gradient, and every process must ask. A matrix whose gradient
    had to be formed comes back with that whole gradient.
    """
    alike: dict[Any, list[Due]] = {}
    for due in matrices:
        geometry, method = projected_geometry(due.slot), due.slot.group["refresh"]
        device = next(iter(due.previous.values())).device
        if method == "auto" and (geometry.is_vocabulary or (not mean and _is_cheaper_unformed(due, device))):
            yield from _search([due], device, _Unformed.of(due, mean or (lambda tensor: tensor)))
            continue
        if mean or not isinstance(due.gradient, Whole):
            whole = due.gradient.rows(slice(None))
            due = due._replace(gradient=Whole(mean(whole) if mean else whole))
        alike.setdefault((device, method, geometry[1:]), []).append(due)
    for (device, _, (height, width, *_)), dues in alike.items():
        room = 0 if subspace.reading_is_free(device) else _BATCH_VALUES
        for batch in batches(dues, [height * width] * len(dues), room):
            wholes: list[Any] = [due.gradient[0] for due in batch]
            grads = (torch.stack(wholes) if len(batch) > 1 else wholes[0][None]).float()
            yield from _search(batch, device, subspace.Dense(select_backend(backend, device), grads, height < width))
            del grads  # The next batch takes its room.


def _search(batch: list[Due], device: torch.device, tall: subspace.Tall) -> list[tuple[Due, Bases | None]]:
    geometry = projected_geometry(batch[0].slot)
    previous = {left: torch.stack([due.previous[left] for due in batch]) for left in geometry.sides}
    with full_precision(device):
        if isinstance(tall, subspace.Dense) and batch[0].slot.group["refresh"] == "svd":
            found, usable = subspace.exact_bases(tall.matrices, geometry.rank)
        else:
            seeds = [due.seed for due in batch]
            found, usable = subspace.fast_bases(tall, previous, seeds, is_transposed=geometry.height < geometry.width)
    bases = ({left: found[left][at].contiguous() for left in previous} for at in range(len(batch)))
    return [(due, each if is_usable else None) for due, each, is_usable in zip(batch, bases, usable, strict=True)]


def _is_cheaper_unformed(due: Due, device: torch.device) -> bool:
    """Whether the search is cheaper on a gradient's two factors than on their product, as it is for few tokens."""
    if not isinstance(due.gradient, Product) or due.gradient.down.dtype is not torch.float32:
        return False
    (_, height, width, rank, _), tokens = projected_geometry(due.slot), len(due.gradient.down)
    columns = subspace.columns_multiplied(min(height, width), rank, device)
    return 0 < columns * tokens * (height + width) < height * width * (tokens + columns)


class _Unformed(NamedTuple):
    """The mean of all processes' gradients, as a batch of one tall matrix that is never formed."""

    gradient: Gradient
    shape: tuple[int, int, int]
    mean: Mean

    @staticmethod
    def of(due: Due, mean: Mean) -> "_Unformed":
        (_, height, width, *_), gradient = projected_geometry(due.slot), due.gradient
        tall = Product(*reversed(gradient)) if height < width and isinstance(gradient, Product) else gradient
        return _Unformed(tall, (1, max(height, width), min(height, width)), mean)

    def largest(self) -> Tensor:
        return self.mean(self.gradient.largest().view(1))

    def times(self, columns: Tensor, transposed: bool = False) -> Tensor:
        return self.mean(self.gradient.times(columns[0], transposed, exactly=True))[None]

    def slabs(self, rows: int) -> Iterator[Tensor]:
        for top in range(0, self.shape[1], rows):
            yield self.mean(self.gradient.rows(slice(top, top + rows)))[None]


def refresh(backend: str, weights: Sequence[tuple[Slot, State]], undo: ExitStack) -> None:
    """Give these weights the bases that their backward pass found, or else find them in their whole gradients.

    `state["waiting"]` marks the matrices whose gradient was of no use. They try again at the next step.
    """
    waiting = {slot.position: _waiting(slot, state) for slot, state in weights}
    matrices: list[Due] = []

    def take(slot: Slot, state: Mapping[str, Any], bases: Bases | None, expert: int = 0) -> None:
        waiting[slot.position][expert], geometry = bases is None, projected_geometry(slot)
        own = _own_rows(slot, geometry.stack[0] if geometry.stack else geometry.height)
        for left, basis in (bases or {}).items():
            if geometry.stack:
                state[BASIS_KEYS[left]][expert - own.start].copy_(basis)
            else:
                state[BASIS_KEYS[left]].copy_(basis[own] if left else basis)

    for slot, state in weights:
        _keep_for_undo(slot, state, undo)
        geometry, shard = projected_geometry(slot), shard_of(slot.param)
        if slot.condensed:
            projection = projection_of(slot.param.grad)
            take(slot, state, projection.bases if projection and projection.is_renewed else None)
            continue
        grad, bases = geometry.matrices(local(slot.grad)), whole_bases(slot, state)
        if geometry.stack:
            for at, expert in enumerate(range(geometry.stack[0])[_own_rows(slot, geometry.stack[0])]):
                own = {left: basis[at] for left, basis in bases.items()}
                matrices += [Due(slot, state, Whole(grad[at]), own, expert)] * waiting[slot.position][expert]
        elif shard:  # Only one gathered gradient is alive at a time.
            due = Due(slot, state, Whole(gather_now(shard, Share(grad, geometry.height))), bases)
            take(slot, state, next(new_bases(backend, [due]))[1])
            del due
        else:
            matrices.append(Due(slot, state, Whole(grad), bases))
    for due, found in new_bases(backend, matrices):
        take(due.slot, due.state, found, due.expert)
    for slot, state in weights:
        _set_waiting(slot, state, waiting[slot.position])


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
    is_scheduled = state["step"] % slot.group["update_proj_gap"] == 0
    return [True] * count if count == 1 or is_scheduled else state["waiting"].bool().tolist()


def _keep_for_undo(slot: Slot, state: State, undo: ExitStack) -> None:
    """Copy the bases to the host without waiting for the device. A copy back would be queued behind this one."""
    undo.callback(state.update, waiting_count=state["waiting_count"])
    for tensor in (state["waiting"], *projected_geometry(slot).bases_in(state).values()):
        is_blank = tensor.is_cpu and not state["step"] and not tensor.any()
        undo.callback(
            tensor.copy_, torch.zeros(()) if is_blank else tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)
        )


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
