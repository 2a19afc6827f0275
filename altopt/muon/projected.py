"""Muon inside a projection: the direction is the polar factor of the projected momentum."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from altopt import _compat
from altopt.kernels.backends import select_backend
from altopt.kernels.linalg import largest_in
from altopt.kernels.momentum.spec import momentum_update
from altopt.kernels.plan import Plan, batches, run_now
from altopt.kernels.projection.spec import ProjectJob
from altopt.kernels.random import Seed
from altopt.kernels.sgd.spec import SgdJob, sgd_update
from altopt.low_rank.adam import AdamDirections
from altopt.low_rank.geometry import projected_geometry
from altopt.low_rank.refresh import Turn, keep_for_undo
from altopt.low_rank.step import ADD, Directions, Thin
from altopt.low_rank.tiling import tiling_of
from altopt.muon import polar
from altopt.muon.momentum import MOMENTUM, bits_for, moment, momentum_jobs
from altopt.muon.tables import turn_tables
from altopt.optim.formats.stored import SCALES
from altopt.optim.shards import Cut, own_elements, own_shape
from altopt.optim.slots import Group, Slot
from altopt.optim.state import Count, Layout

_TURNED_AT_ONCE = 1 << 20
_BETWEEN_STEPS = 1 << 31  # Added to the count of steps, it gives a turn random bits of its own.


class _Kind(NamedTuple):
    """What the matrices of a batch share."""

    group_number: int
    shape: tuple[int, ...]
    """That of one whole projection."""
    cut: Cut
    """It is empty if they are whole here, as the experts of a sharded stack are."""


class MuonDirections(Directions):
    """A group with `use_muon=False` gets AdamW's directions."""

    def __init__(self, adam: AdamDirections) -> None:
        self._adam = adam

    def layout(self, slot: Slot, shape: tuple[int, ...]) -> Layout:
        if not slot.group["use_muon"]:
            return self._adam.layout(slot, shape)
        return {"step": Count(), MOMENTUM: moment(slot.group, shape)}

    def numbers(self, group: Group, step: int) -> dict[str, float]:
        return {"beta": float(group["momentum"])} if group["use_muon"] else self._adam.numbers(group, step)

    def automatic_scale(self, slot: Slot) -> float:
        """Even whole, Muon fine-tunes best at several times AdamW's rate.

        A lower rank shrinks the update, but not its largest singular value, so only half of the shrinkage is made up.
        """
        if not slot.group["use_muon"]:
            return self._adam.automatic_scale(slot)
        return 4.5 * math.sqrt(projected_geometry(slot).shrinkage)

    def plan(self, plan: Plan, parts: Sequence[Thin]) -> None:
        self._adam.plan(plan, [part for part in parts if not part.of.slot.group["use_muon"]])
        alike: dict[_Kind, list[Thin]] = {}
        for part in parts:
            if (slot := part.of.slot).group["use_muon"]:
                geometry = projected_geometry(slot)
                cut = Cut() if geometry.stack else tiling_of(slot).thin.cut
                alike.setdefault(_Kind(slot.group_number, geometry.projected_shape[-2:], cut), []).append(part)
        for kind, batch in alike.items():
            with plan.scope():
                _plan_batch(plan, kind, batch)

    def plan_fused(self, plan: Plan, parts: Sequence[tuple[ProjectJob, Thin]]) -> list[bool]:
        adams = [at for at, (_, part) in enumerate(parts) if not part.of.slot.group["use_muon"]]
        taken = dict(zip(adams, self._adam.plan_fused(plan, [parts[at] for at in adams]), strict=True))
        return [taken.get(at, False) for at in range(len(parts))]

    def follows_basis(self, slot: Slot) -> bool:
        return len(projected_geometry(slot).sides) == 1

    def turn(self, backend: str, turns: Sequence[Turn], undo: ExitStack) -> None:
        turn_tables([each for each in turns if not each.slot.group["use_muon"]], undo)
        turns = [each for each in turns if each.slot.group["use_muon"]]
        keep_for_undo([tensor for each in turns for tensor in _momentum_of(each)], undo)
        by_device: dict[torch.device, list[Turn]] = {}
        for each in turns:
            by_device.setdefault(each.matrix.device, []).append(each)
        for device, own in by_device.items():
            tensors = [[each.matrix, *_momentum_of(each)] for each in own]
            run_now(
                select_backend(backend, device), lambda plan, given, own=own: _plan_turns(plan, own, given), tensors
            )


def _plan_batch(plan: Plan, kind: _Kind, parts: Sequence[Thin]) -> None:
    of, (rows, rank), own_rows = parts[0].of, kind.shape, parts[0].grad.shape[-2]
    counts, group = [math.prod(part.grad.shape[:-2]) for part in parts], of.slot.group
    if not (count := sum(counts)):
        return
    momenta, grads = plan.scratch((2, count, own_rows, rank))
    moves, weights = plan.scratch((count,)), [part.of.weight for part in parts]
    bits, processes = bits_for(group, rank), kind.cut.groups
    # A kernel gathers the gradients, since it can leave out the weights that have none in a step, as torch cannot.
    plan.call(Tensor.zero_, grads, serves=weights)
    sources = [each for part in parts for each in (part.grad if part.grad.ndim > 2 else [part.grad])]
    copies = [SgdJob(source, grad, ADD[1], ADD[0]) for source, grad in zip(sources, grads, strict=True)]
    skipped = sgd_update.add_to(
        plan, copies, [part.of.name for part, n in zip(parts, counts, strict=True) for _ in range(n)]
    )
    plan.call(_screen, grads, skipped, moves, processes, temporary_bytes=32 * count, serves=weights)
    with plan.scope():
        jobs = []
        for part, grad, momentum in zip(parts, grads.split(counts), momenta.split(counts), strict=True):
            options, seed = (
                (bits, bool(group["nesterov"]), part.of.numbers["beta"]),
                part.of.seed._replace(offset=part.offset),
            )
            jobs += momentum_jobs(plan, part.of.state, seed, grad.view(-1), momentum.view(-1), options)
        momentum_update.add_to(plan, jobs, [""] * len(jobs))
    squares, numbers = plan.scratch((polar.SQUARES, count, rank, rank)), (bits, of.numbers["beta"], float(group["eps"]))
    plan.call(Tensor.mul_, moves, 0.2 * math.sqrt(rows), serves=weights)
    arguments = momenta, grads, squares, moves, *numbers, processes
    plan.call(polar.polar, *arguments, temporary_bytes=32 * count * rank, serves=weights)
    results = [each.view(-1) for each in grads.split(counts)]
    plan.call(_compat.copy_each, [part.direction.view(-1) for part in parts], results, serves=weights)


def _screen(grads: Tensor, skipped: Tensor, moves: Tensor, groups: Sequence["dist.ProcessGroup"]) -> None:
    """Set `moves` to 0 for each matrix whose gradient is zero, and to 1 for the others.

    A gradient of which an entry was skipped becomes zero. What is left of it may be only rounding.
    """
    facts = torch.stack([largest_in(grads), skipped.float()])
    for group in groups:
        dist.all_reduce(facts, dist.ReduceOp.MAX, group=group)
    moves.copy_(facts[0].sign_().mul_(1 - facts[1]))
    grads.mul_(moves[:, None, None])


def _momentum_of(turn: Turn) -> list[Tensor]:
    return [turn.state[key] for key in (MOMENTUM, MOMENTUM + SCALES) if key in turn.state]


def _plan_turns(plan: Plan, turns: Sequence[Turn], operands: Sequence[Sequence[Tensor]]) -> None:
    """The momentum's kernel decodes if it keeps all of the momentum, and encodes its gradient if it keeps none."""
    alike: dict[Any, list[int]] = {}
    for at, (slot, _, _) in enumerate(turns):
        shape = own_shape(tiling_of(slot).thin.cut, projected_geometry(slot).projected_shape)
        alike.setdefault(shape, []).append(at)
    for shape, same in alike.items():
        for batch in batches(same, [math.prod(shape)] * len(same), _TURNED_AT_ONCE) if math.prod(shape) else ():
            with plan.scope():
                old, new = plan.scratch((2, len(batch), *shape))
                plan.call(Tensor.zero_, new)
                _plan_coding(plan, [(turns[at], operands[at]) for at in batch], new, old, kept=1.0)
                plan.call(_multiply, old, [operands[at][0] for at in batch], new)
                _plan_coding(plan, [(turns[at], operands[at]) for at in batch], new, old, kept=0.0)


def _plan_coding(
    plan: Plan, turns: Sequence[tuple[Turn, Sequence[Tensor]]], grads: Tensor, momenta: Tensor, kept: float
) -> None:
    jobs = []
    for ((slot, state, _), (_, *stored)), grad, momentum in zip(turns, grads, momenta, strict=True):
        shape = projected_geometry(slot).projected_shape
        seed = Seed(slot.position, state["step"] + _BETWEEN_STEPS, own_elements(tiling_of(slot).thin.cut, shape).start)
        operands = dict(zip((MOMENTUM, MOMENTUM + SCALES), stored, strict=False))
        options = bits_for(slot.group, shape[-1]), False, kept
        jobs += momentum_jobs(plan, operands, seed, grad.view(-1), momentum.view(-1), options)
    momentum_update.add_to(plan, jobs, [""] * len(jobs))


def _multiply(momenta: Tensor, turns: list[Tensor], out: Tensor) -> None:
    torch.matmul(momenta, torch.stack(turns), out=out)
