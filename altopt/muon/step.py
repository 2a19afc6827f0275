"""Planning a step. Matrices of one shape go through the momentum, the iteration and the move together."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from altopt.kernels.codec import block_count
from altopt.kernels.momentum.spec import BLOCK_SIZES, momentum_update
from altopt.kernels.plan import Plan
from altopt.kernels.precision import has_bf16_products
from altopt.kernels.sgd.spec import SgdJob
from altopt.models.matrices import read_as_matrices
from altopt.muon import iteration, owners
from altopt.muon.momentum import bits_for, moment, momentum_jobs
from altopt.optim.rule import Operands
from altopt.optim.shards import Shard, shard_of
from altopt.optim.slots import Group, Slot
from altopt.optim.staging import plan_moves
from altopt.optim.state import Moment

_BATCH_VALUES_ON_CPU, _BATCH_VALUES = 1 << 19, 1 << 24
"""A batch takes three times its size in scratch. On a CPU it should stay in the cache."""


class _Piece(NamedTuple):
    """What a batch has of a parameter: all that this process holds of a matrix, or some experts of a stack."""

    of: Operands
    rows: slice


class _Kind(NamedTuple):
    """What the matrices of a batch share."""

    iteration: tuple[Any, ...]
    """Its steps, its gain, `eps` and the coefficients. Groups that agree in these share batches."""
    height: int
    width: int
    dtype: torch.dtype
    """The dtype in which the iteration runs."""
    bits: int
    shard: Shard | None
    """It is None if they are whole here, as the experts of a sharded stack are."""


def momentum_of(slot: Slot) -> Moment:
    stack, height, width = _shape_of(slot)
    return moment(slot.group, (*stack, height, width))


def iteration_numbers(group: Group) -> iteration.Numbers:
    return iteration.Numbers._make(map(float, (*group["ns_coefficients"], group["eps"])))


def scratch_bytes(slots: Sequence[Slot]) -> int:
    """About the most that a step of these takes."""
    matrices: dict[_Kind, int] = {}
    for slot in slots:
        kind, stack = _kind_of(slot), _shape_of(slot)[0]
        most = _run_length(kind, slot.param.device) if stack else _batch_size(kind, slot.param.device)
        matrices[kind] = min(most, stack[0] if stack else matrices.get(kind, 0) + 1)
    sizes = (count * kind.height * kind.width * kind.dtype.itemsize for kind, count in matrices.items())
    return 3 * max(sizes, default=0)


def plan_step(plan: Plan, parameters: Sequence[Operands]) -> None:
    alike: dict[_Kind, list[_Piece]] = {}
    for each in parameters:
        kind = _kind_of(each.slot)
        if _shape_of(each.slot)[0]:
            for experts in _runs_of_experts(each, kind, _run_length(kind, plan.device)):
                _plan_whole(plan, kind, [_Piece(each, experts)], experts.stop - experts.start)
        else:
            alike.setdefault(kind, []).append(_Piece(each, slice(0, len(each.weight))))
    dealt = parameters[0].slot.position  # While stepping during backward, each call must begin at another rank.
    for kind, pieces in alike.items():
        most = _batch_size(kind, plan.device)
        if kind.shard is None:
            for start in range(0, len(pieces), most):
                _plan_whole(plan, kind, batch := pieces[start : start + most], len(batch))
        else:
            for turn, batch in owners.turns(kind.shard, pieces, most, dealt):
                _plan_sharded(plan, kind, batch, turn)
            dealt += len(pieces)


def _shape_of(slot: Slot) -> tuple[tuple[int, ...], int, int]:
    return read_as_matrices(slot.param.shape, slot.group["convolution"])


def _kind_of(slot: Slot) -> _Kind:
    (stack, height, width), param = _shape_of(slot), slot.param
    suits = torch.bfloat16 if param.dtype is torch.bfloat16 and has_bf16_products(param.device) else torch.float32
    shard = None if stack else shard_of(param)
    dtype = getattr(torch, chosen) if isinstance(chosen := slot.group["ns_dtype"], str) else chosen or suits
    group = slot.group
    outputs, inputs = (width, height) if group["transposed"] else (height, width)
    matches_adamw = group["adjust_lr_fn"] == "match_rms_adamw"
    gain = 0.2 * math.sqrt(max(outputs, inputs)) if matches_adamw else math.sqrt(max(1, outputs / inputs))
    return _Kind(
        (int(group["ns_steps"]), gain, *iteration_numbers(group)), height, width, dtype, bits_for(group, width), shard
    )


def _batch_size(kind: _Kind, device: torch.device) -> int:
    return max(1, (_BATCH_VALUES_ON_CPU if device.type == "cpu" else _BATCH_VALUES) // (kind.height * kind.width))


def _experts_to_an_edge(kind: _Kind) -> int:
    """The number of experts after which a block of codes and a matrix end together. It is 1 for all usual shapes."""
    block = 1 if kind.bits == 32 else BLOCK_SIZES[kind.bits]
    return block // math.gcd(kind.height * kind.width, block)


def _run_length(kind: _Kind, device: torch.device) -> int:
    return max(1, _batch_size(kind, device) // _experts_to_an_edge(kind)) * _experts_to_an_edge(kind)


def _runs_of_experts(stack: Operands, kind: _Kind, count: int) -> Iterator[slice]:
    """Each run ends on the edge of a block of codes, or with this process's part."""
    lead, held = stack.seed.offset // (kind.height * kind.width) % _experts_to_an_edge(kind), len(stack.weight)
    for first in range(-lead, held, count) if held else ():
        yield slice(max(first, 0), min(first + count, held))


def _plan_whole(plan: Plan, kind: _Kind, pieces: Sequence[_Piece], count: int) -> None:
    size, block = kind.height * kind.width, BLOCK_SIZES[kind.bits]
    with plan.scope():
        buffers, norms = plan.scratch((2, count, kind.height, kind.width), kind.dtype), None
        if size % block == 0 or not _shape_of(pieces[0].of.slot)[0]:  # Else a block has values of two experts.
            norms = plan.scratch((count, block_count(size, block)))
        _plan_momentum(plan, kind, pieces, buffers[0], norms)
        _plan_moves(plan, pieces, buffers[_plan_iteration(plan, kind, pieces, buffers, norms)])


def _plan_sharded(plan: Plan, kind: _Kind, pieces: Sequence[_Piece], turn: owners.Turn) -> None:
    own_shape = len(pieces), len(pieces[0].of.weight), kind.width
    with plan.scope():
        buffers = plan.scratch((2, turn.counts[turn.shard.rank], kind.height, kind.width), kind.dtype)
        with plan.scope():
            _plan_momentum(plan, kind, pieces, own_rows := plan.scratch(own_shape, kind.dtype), None)
            plan.call(owners.to_owners, turn, own_rows, buffers[1], buffers[0])
        result = _plan_iteration(plan, kind, pieces, buffers, None) if buffers.numel() else 0
        own_rows = plan.scratch(own_shape, kind.dtype)
        plan.call(owners.from_owners, turn, own_rows, buffers[1 - result], buffers[result])
        _plan_moves(plan, pieces, own_rows)


def _plan_momentum(plan: Plan, kind: _Kind, pieces: Sequence[_Piece], directions: Tensor, norms: Tensor | None) -> None:
    """`directions` and `norms` hold the pieces in order. With `norms`, each piece must begin on a block's edge."""
    jobs, names = [], []
    with plan.scope():
        for at, ((of, rows), direction) in enumerate(zip(pieces, directions.view(-1).chunk(len(pieces)), strict=True)):
            grad, skipped = plan.dense(of.grad[rows]).view(-1), rows.start * math.prod(of.weight.shape[1:])
            options = kind.bits, bool(of.slot.group["nesterov"]), of.numbers["beta"]
            own_norms = None if norms is None else norms.view(len(pieces), -1)[at]
            jobs += (own := momentum_jobs(plan, of.state, of.seed, grad, direction, options, skipped, own_norms))
            names += [of.name] * len(own)
        momentum_update.add_to(plan, jobs, names)


def _plan_iteration(plan: Plan, kind: _Kind, pieces: Sequence[_Piece], buffers: Tensor, norms: Tensor | None) -> int:
    """Returns which of the two buffers has the result."""
    (steps, gain, *values), count, side = kind.iteration, buffers.shape[1], min(kind.height, kind.width)
    rounds, numbers = iteration.rounds_of(steps, kind.height, kind.width, kind.dtype), iteration.Numbers(*values)
    with plan.scope():
        squares = plan.scratch((min(2, max(rounds, default=1)), count, side, side), kind.dtype)
        temporaries = 16 * (count * kind.height if norms is None else norms.numel())
        arguments, weights = (buffers, squares, norms, rounds, numbers, gain), [piece.of.weight for piece in pieces]
        plan.call(iteration.orthogonalise, *arguments, temporary_bytes=temporaries, serves=weights)
    return len(rounds) % 2


def _plan_moves(plan: Plan, pieces: Sequence[_Piece], directions: Tensor) -> None:
    jobs = []
    for (of, rows), direction in zip(pieces, directions.view(-1).chunk(len(pieces)), strict=True):
        seed = of.seed.skipping(rows.start * math.prod(of.weight.shape[1:]))
        jobs.append(SgdJob(direction.view(of.weight[rows].shape), of.weight[rows], seed, of.move))
    plan_moves(plan, jobs, [piece.of.name for piece in pieces])
