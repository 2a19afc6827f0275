"""The `triton` backend."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from altopt.kernels.operands import address
from altopt.kernels.plan import Plan
from altopt.kernels.sgd.spec import SGD_RECORD, SgdJob
from altopt.kernels.triton.numerics import is_finite, widen
from altopt.kernels.triton.random import WEIGHT_ROUNDING, stream_key
from altopt.kernels.triton.records import Launches, fields, locate, read_float, read_multiple, read_pointer
from altopt.kernels.triton.update import moved_weight

_DIRECTION, _WEIGHT, _SKIPPED, _SIZE = fields(SGD_RECORD, "direction weight skipped size")
_POSITION, _STEP, _OFFSET, _LR, _KEEP = fields(SGD_RECORD, "seed.position seed.step seed.offset move.lr move.keep")
_SPAN = 4096


def sgd_update(plan: Plan, jobs: Sequence[SgdJob], skipped: Tensor) -> None:
    launches = Launches()
    for index, job in enumerate(jobs):
        aligned = (address(job.direction) | address(job.weight)) % 16 == 0 and job.weight.numel() % 8 == 0
        row, programs = job.row(address(skipped) + 4 * index), -(-job.weight.numel() // _SPAN)
        kind = {"DIRECTION": job.direction.dtype, "WEIGHT": job.weight.dtype, "ALIGNED": aligned, "SPAN": _SPAN}
        stochastic = job.move.is_stochastic_for(job.weight)
        launches.add(_sgd_kernel, SGD_RECORD, row, programs, **kind, STOCHASTIC=stochastic, num_warps=8)
    launches.add_to(plan)


@triton.jit
def _sgd_kernel(
    table: tl.tensor,
    DIRECTION: tl.constexpr,
    WEIGHT: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    ALIGNED: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    record, program = locate(table)
    start, at = program * SPAN, tl.arange(0, SPAN)
    inside = at < tl.minimum(read_multiple(record + _SIZE, 8 if ALIGNED else 1) - start, SPAN).to(tl.int32)
    weights = read_pointer(record + _WEIGHT, WEIGHT, ALIGNED) + start + at
    direction = widen(tl.load(read_pointer(record + _DIRECTION, DIRECTION, ALIGNED) + start + at, inside))
    usable = is_finite(direction * direction)
    lr, keep = read_float(record + _LR), read_float(record + _KEEP)
    key = stream_key(tl.load(record + _POSITION), tl.load(record + _STEP), WEIGHT_ROUNDING)
    elements = (tl.load(record + _OFFSET) + start).to(tl.uint32) + at.to(tl.uint32)
    weight, direction = widen(tl.load(weights, inside)), tl.where(usable, direction, 0.0)
    tl.store(weights, moved_weight(weight, direction, lr, keep, key, elements, WEIGHT, STOCHASTIC), inside)
    tl.store(read_pointer(record + _SKIPPED, tl.int32), 1, tl.max((inside & ~usable).to(tl.int32)) != 0)
