"""The keep ratios: checking them, moving them, and what they cost."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from numbers import Real
from statistics import fmean
from typing import Any

from altopt.vcas.arguments import VcasSampleArguments

_LOWEST = 1e-4  # Keeps a falling ratio above zero, and near enough to rise again.


def checked_ratios(name: str, value: Any, count: int, *, rising: bool = False) -> list[float]:
    """Return `count` ratios, from one number for all or from that many numbers."""
    values = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value] * count
    if len(values) != count:
        raise ValueError(f"{name} has {len(values)} ratios, but the model needs {count}")
    for each in values:
        if isinstance(each, bool) or not isinstance(each, Real) or not 0 < float(each) <= 1:
            raise ValueError(f"{name} must be in (0, 1], not {each!r}")
    if rising and any(lower > upper for lower, upper in pairwise(values)):
        raise ValueError(f"{name} must not grow towards the input, which is its first entry: {values}")
    return [float(each) for each in values]


def next_s(args: VcasSampleArguments, s: float, sgd_var: float, act_var: float) -> float:
    if act_var > args.act_var_tau * sgd_var:
        return min(1.0, s + args.s_update_step)
    return s - args.s_update_step if s - args.s_update_step >= _LOWEST else s


def next_act_ratios(args: VcasSampleArguments, ratios: Sequence[float], shares: Sequence[float | None]) -> list[float]:
    """A block without a share had no gradient, and asks for no more than the blocks that had."""
    known = [share for share in shares if share is not None]
    if not known:
        return list(ratios)
    targets = accumulate((known[0] if share is None else share for share in shares), max)
    decay = args.act_sched_decay
    return [min(1.0, decay * old + (1 - decay) * target) for old, target in zip(ratios, targets, strict=True)]


def next_row_ratio(args: VcasSampleArguments, ratio: float, sgd_var: float, w_var: float) -> float:
    if w_var > args.w_var_tau * sgd_var:
        return min(1.0, ratio / args.w_ratio_mul)
    return max(min(_LOWEST, ratio), ratio * args.w_ratio_mul)


def flops_ratio(args: VcasSampleArguments, act: Sequence[float], rows_by_block: Sequence[Sequence[float]]) -> float:
    """The FLOPs of one period, its probe included, over those of exact training."""
    period, m = args.cal_var_freq, args.cal_var_m
    probe_pass = 1 + 2 * fmean(act)
    step = 1 + fmean(act) + fmean(keep * fmean(rows or [1.0]) for keep, rows in zip(act, rows_by_block, strict=True))
    return (step * period + 3 * m + probe_pass * m * m) / (3 * period)
