"""When a weight's basis is recomputed, and from what."""

import math
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from altopt.galore import subspace
from altopt.galore.geometry import BASIS_KEYS, Geometry
from altopt.kernels.backends import Backend
from altopt.kernels.precision import full_precision
from altopt.kernels.random import refresh_seed
from altopt.optim.collectives import Share, gather_now
from altopt.optim.shards import local, shard_of
from altopt.optim.slots import Slot


def is_due(state: dict[str, Any], group: dict[str, Any]) -> bool:
    """Whether the next step recomputes a basis, and so needs the whole gradient."""
    return state["step"] % group["update_proj_gap"] == 0 or state["waiting_count"] > 0


def refresh(backend: Backend, slot: Slot, state: dict[str, Any], geometry: Geometry, undo: ExitStack) -> None:
    """Recompute the bases that are due. `state["waiting"]` marks the matrices whose gradient was of no use."""
    count = math.prod(geometry.stack)
    waiting = [1] * count if state["step"] % slot.group["update_proj_gap"] == 0 else state["waiting"].tolist()
    grad, shard = geometry.matrices(local(slot.grad)), shard_of(slot.param)
    bases = {left: state[BASIS_KEYS[left]] for left in geometry.sides}
    undo.callback(state.update, waiting_count=state["waiting_count"])
    for tensor in (state["waiting"], *bases.values()):  # Kept on the host, and not at all before the first step.
        undo.callback(tensor.copy_, tensor.to("cpu", copy=True) if state["step"] or tensor.any() else torch.zeros(()))

    def renew(matrix: Tensor, bases: dict[bool, Tensor], index: int) -> None:
        seed = refresh_seed(slot.position, state["step"] + 1, index)
        waiting[index] = not _renew(backend, matrix, bases, slot.group["refresh"], seed)

    if geometry.stack:
        own = range(count)[shard.rows(count)] if shard else range(count)
        for at, expert in enumerate(own):
            if waiting[expert]:
                renew(_copy(grad[at]), {left: basis[at] for left, basis in bases.items()}, expert)
    elif shard:
        whole = bases | ({True: gather_now(shard, Share(bases[True], geometry.height))} if True in bases else {})
        renew(gather_now(shard, Share(grad, geometry.height)).float(), whole, 0)
        if True in bases:
            bases[True].copy_(whole[True][shard.rows(geometry.height)])
    else:
        renew(_copy(grad), bases, 0)
    state["waiting"].copy_(torch.tensor(waiting, dtype=torch.uint8))
    if shard and geometry.stack:
        torch.distributed.all_reduce(state["waiting"], torch.distributed.ReduceOp.MIN, group=shard.group)
    state["waiting_count"] = int(state["waiting"].sum())  # On the host, so that a steady step need not ask the device.


def _copy(matrix: Tensor) -> Tensor:
    return matrix.to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def _renew(backend: Backend, matrix: Tensor, bases: dict[bool, Tensor], method: str, seed: int) -> bool:
    """Overwrite `bases`, unless `matrix` (an fp32 copy, which this scales) is all zero or not finite."""
    largest = float(torch.stack(matrix.aminmax()).abs().max())
    if not 0 < largest < math.inf:
        return False
    # By a power of two, which changes no digit; in two halves, since the factor itself may overflow fp32.
    exponent = -math.frexp(largest)[1]
    for part in (exponent,) if abs(exponent) < 100 else (exponent // 2, exponent - exponent // 2):
        matrix.mul_(2.0**part)
    rank = next(iter(bases.values())).shape[-1]
    with full_precision(matrix.device):
        if method == "svd":
            new = subspace.exact_bases(matrix, rank)
        else:
            new = subspace.fast_bases(backend, matrix, rank, tuple(bases), seed)
            new = {left: subspace.aligned(new[left], basis) for left, basis in bases.items()}
    for left, basis in bases.items():
        basis.copy_(new[left])
    return True
