"""The plan for pairs. Their kernel takes whole factors and fp32 moments, so all else goes through scratch, in buckets.

The rows of `A` are its rank, which the preconditioner mixes, so under FSDP2 no process can step its share alone.
Adapters are small: each process gathers whole pairs, steps them just as one process would, and keeps its own rows.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from altopt import _compat
from altopt.kernels.lora.spec import Factor, PairJob, PairShape, step_pairs
from altopt.kernels.moments.spec import ConvertJob, decode_moments, encode_moments
from altopt.kernels.plan import Plan, batches
from altopt.kernels.precision import widest_float
from altopt.kernels.random import Seed
from altopt.optim.adamw import bias_correction, coefficients_of, moments_of
from altopt.optim.collectives import Share, gather
from altopt.optim.rule import Operands
from altopt.optim.shards import Shard, shard_of
from altopt.optim.staging import cut_at_first_block

BUCKET_ELEMENTS = 1 << 22
"""A bucket's gathered factors have this many values. With gradients and moments, that is 64 MB in fp32."""


class PairOperands(NamedTuple):
    a: Operands
    b: Operands
    shape: PairShape
    damping: float | None
    simultaneous: bool


def plan_pairs(plan: Plan, pairs: Sequence[PairOperands]) -> None:
    everyone = [factor for pair in pairs for factor in pair[:2]]
    sizes, room = [pair.a.slot.param.numel() + pair.b.slot.param.numel() for pair in pairs], math.inf
    if any(shard_of(factor.slot.param) for factor in everyone):
        room = BUCKET_ELEMENTS
    elif any("exp_avg_absmax" in factor.state for factor in everyone):
        room = max(1 << 16, sum(sizes) // 16)
    for bucket in batches(pairs, sizes, room):
        with plan.scope():
            owners = [factor for pair in bucket for factor in pair[:2]]
            own = [_factor(plan, owner) for owner in owners]
            _plan_corrections(plan, owners, own)
            decoded = [
                job
                for owner, factor in zip(owners, own, strict=True)
                if "exp_avg_absmax" in owner.state and factor.m is not None and factor.v is not None
                for job in cut_at_first_block(ConvertJob(moments_of(owner), factor.m, factor.v, owner.seed))
            ]
            decode_moments.add_to(plan, decoded)
            whole, stepped_rows = _gathered(plan, owners, own)
            jobs = [PairJob(a, b, *pair[2:]) for a, b, pair in zip(whole[::2], whole[1::2], bucket, strict=True)]
            step_pairs.add_to(plan, jobs, [owner.name for owner in owners])
            if stepped_rows:
                plan.call(_compat.copy_each, *zip(*stepped_rows, strict=True))
            encode_moments.add_to(plan, decoded)


def _factor(plan: Plan, of: Operands) -> Factor:
    """The part of a factor that this process holds."""
    if of.grad is None:
        return Factor(plan.dense(of.weight))
    steps = of.state.get("step")
    seed = Seed(of.seed.position, of.seed.step if steps is None else 0)
    factor = Factor(plan.dense(of.weight, written=True), plan.dense(of.grad), steps=steps, seed=seed, move=of.move)
    if "exp_avg" not in of.state:
        return factor
    m, v = (plan.scratch(each.shape) if "exp_avg_absmax" in of.state else each for each in moments_of(of)[:2])
    return factor._replace(m=m, v=v, coefficients=coefficients_of(of))


def _plan_corrections(plan: Plan, owners: Sequence[Operands], factors: list[Factor]) -> None:
    """Packed experts count their steps on the device, so their bias corrections are worked out there."""
    by_group: dict[int, dict[int, Tensor]] = {}
    for index, (owner, factor) in enumerate(zip(owners, factors, strict=True)):
        if factor.steps is not None and factor.m is not None and owner.slot.group["correct_bias"]:
            by_group.setdefault(owner.slot.group_number, {})[index] = factor.steps
    for steps in by_group.values():
        sizes, betas = list(map(len, steps.values())), factors[min(steps)].coefficients[:2]
        corrections = plan.scratch((sum(sizes),))
        counts = list(steps.values())
        plan.call(_correct, counts, corrections, *betas, temporary_bytes=64 * sum(sizes), serves=counts)
        for index, part in zip(steps, corrections.split(sizes), strict=True):
            factors[index] = factors[index]._replace(corrections=part)


def _correct(steps: list[Tensor], corrections: Tensor, beta1: float, beta2: float) -> None:
    following = torch.cat(steps).to(widest_float(corrections.device)) + 1
    corrections.copy_(bias_correction(following, beta1, beta2)[0])


def _gathered(
    plan: Plan, owners: Sequence[Operands], factors: Sequence[Factor]
) -> tuple[list[Factor], list[tuple[Tensor, Tensor]]]:
    """The whole factors; and for each tensor that their step changes, this process's rows and where those then lie."""
    shares: dict[Shard, dict[tuple[int, str], Share]] = {}
    for index, (owner, factor) in enumerate(zip(owners, factors, strict=True)):
        for name in ("weight", "grad", "m", "v") if (shard := shard_of(owner.slot.param)) else ():
            if shard and (rows := getattr(factor, name)) is not None:
                shares.setdefault(shard, {})[index, name] = Share(rows, len(owner.slot.param))
    wholes, stepped_rows = list(factors), []
    for shard, own in shares.items():
        for ((index, name), share), whole in zip(own.items(), gather(plan, shard, list(own.values())), strict=True):
            wholes[index] = wholes[index]._replace(**{name: whole})  # type: ignore[arg-type]
            if name != "grad" and factors[index].grad is not None and share.rows.numel():
                stepped_rows.append((share.rows, whole[shard.rows(share.whole_height)]))
    return wholes, stepped_rows
