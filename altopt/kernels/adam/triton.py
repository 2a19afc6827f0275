"""The Adam update: one launch for all tensors of one kind."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from altopt.kernels.adam.spec import ADAM_RECORD, AdamJob
from altopt.kernels.codec import BLOCK_SIZE
from altopt.kernels.operands import address
from altopt.kernels.plan import Plan
from altopt.kernels.triton.codec import BLOCK, decode, encode
from altopt.kernels.triton.numerics import widen
from altopt.kernels.triton.random import MOMENT_ROUNDING, WEIGHT_ROUNDING, stream_key
from altopt.kernels.triton.records import Launches, fields, locate, read_float, read_pointer
from altopt.kernels.triton.update import adam_direction, moved_weight, read_coefficients

_SPAN = 32 * BLOCK_SIZE
_TILING = {"SPAN": _SPAN, "BLOCKS": 4, "num_warps": 4, "maxnreg": 128}  # With no stated limit, ptxas spills registers.

_GRAD, _TARGET, _M, _V, _M_ABSMAX, _V_ABSMAX = fields(ADAM_RECORD, "grad target m v m_absmax v_absmax")
_GRAD_SCALE, _SKIPPED, _SIZE, _COEFFICIENTS = fields(ADAM_RECORD, "grad_scale skipped size adam.beta1")
_POSITION, _STEP, _OFFSET, _LR, _KEEP = fields(ADAM_RECORD, "seed.position seed.step seed.offset move.lr move.keep")


def adam_update(plan: Plan, jobs: Sequence[AdamJob], skipped: Tensor) -> None:
    launches = Launches()
    for index, job in enumerate(jobs):
        add_adam(launches, job, address(skipped) + 4 * index)
    launches.add_to(plan)


def add_adam(launches: Launches, job: AdamJob, flag: int) -> None:
    """`flag` is the address of the job's entry in `skipped`."""
    launches.add(
        _adam_kernel,
        ADAM_RECORD,
        job.row(flag),
        -(-job.target.numel() // _SPAN),
        GRAD=job.grad.dtype,
        TARGET=job.target.dtype,
        MOVES=job.move is not None,
        STOCHASTIC=job.move is not None and job.move.is_stochastic_for(job.target),
        QUANTIZED=job.moments.m_absmax is not None,
        ALIGNED=is_aligned(job),
        **_TILING,
    )


def is_aligned(job: AdamJob) -> bool:
    addresses = address(job.grad) | address(job.target) | address(job.moments.m) | address(job.moments.v)
    return addresses % 16 == 0 and job.target.numel() % 8 == 0


@triton.jit
def _adam_kernel(
    table: tl.tensor,
    GRAD: tl.constexpr,
    TARGET: tl.constexpr,
    MOVES: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    QUANTIZED: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCKS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    record, program = locate(table)
    start = program * SPAN
    count = tl.minimum(tl.load(record + _SIZE) - start, SPAN)
    update_span(record, start, count, GRAD, TARGET, MOVES, STOCHASTIC, QUANTIZED, ALIGNED, BLOCKS)


@triton.jit
def update_span(
    record: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    GRAD: tl.constexpr,
    TARGET: tl.constexpr,
    MOVES: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    QUANTIZED: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Update `count` elements of an `AdamRecord` from `start`. They are whole blocks, or end with the tensor.

    `BLOCKS` must be the number of warps: a smaller tile would be copied among them, and its update in place a race.
    """
    MOMENT: tl.constexpr = tl.uint8 if QUANTIZED else tl.float32
    first_block = start // BLOCK
    start = first_block * BLOCK
    count = count.to(tl.int32)
    if ALIGNED:
        count = count // 8 * 8
    grads = read_pointer(record + _GRAD, GRAD, ALIGNED) + start
    targets = read_pointer(record + _TARGET, TARGET, ALIGNED) + start
    ms = read_pointer(record + _M, MOMENT, ALIGNED) + start
    vs = read_pointer(record + _V, MOMENT, ALIGNED) + start
    m_absmaxes = read_pointer(record + _M_ABSMAX, tl.float32) + first_block
    v_absmaxes = read_pointer(record + _V_ABSMAX, tl.float32) + first_block
    grad_scale = tl.load(read_pointer(record + _GRAD_SCALE, tl.float32), tl.load(record + _GRAD_SCALE) != 0, 1.0)
    gain1, gain2, eps, correction = read_coefficients(record + _COEFFICIENTS)
    lr, keep = read_float(record + _LR), read_float(record + _KEEP)
    position, step = tl.load(record + _POSITION), tl.load(record + _STEP)
    weight_key, moment_key = stream_key(position, step, WEIGHT_ROUNDING), stream_key(position, step, MOMENT_ROUNDING)
    first_element = (tl.load(record + _OFFSET) + start).to(tl.uint32)

    skipped = tl.zeros((BLOCKS, BLOCK), tl.int1)
    for tile in range(tl.cdiv(count, BLOCKS * BLOCK)):
        blocks = tile * BLOCKS + tl.arange(0, BLOCKS)[:, None]
        # No thread takes more than 8 neighbours of any dtype, so all tiles share one layout, a warp for each block.
        at = tl.max_contiguous(blocks * BLOCK + tl.arange(0, BLOCK)[None, :], [1, 8])
        inside, block_inside = at < count, blocks * BLOCK < count
        elements = first_element + at.to(tl.uint32)
        grad = widen(tl.load(grads + at, inside, 0.0)) * grad_scale
        m, v = tl.load(ms + at, inside, 0), tl.load(vs + at, inside, 0)
        if MOVES:
            weight = widen(tl.load(targets + at, inside))
        if QUANTIZED:
            m = decode(m, tl.load(m_absmaxes + blocks, block_inside, 0.0), True)
            v = decode(v, tl.load(v_absmaxes + blocks, block_inside, 0.0), False)

        result, m, v, usable = adam_direction(grad, m, v, gain1, gain2, eps, correction)
        skipped |= ~usable
        if MOVES:
            result = moved_weight(weight, result, lr, keep, weight_key, elements, TARGET, STOCHASTIC)
        tl.store(targets + at, result, inside)
        if QUANTIZED:
            block_starts = first_element + (blocks * BLOCK).to(tl.uint32)
            m, m_absmax = encode(m, moment_key, block_starts, True)
            v, v_absmax = encode(v, moment_key, block_starts, False)
            tl.store(m_absmaxes + blocks, m_absmax, block_inside)
            tl.store(v_absmaxes + blocks, v_absmax, block_inside)
        tl.store(ms + at, m, inside)
        tl.store(vs + at, v, inside)
    tl.store(read_pointer(record + _SKIPPED, tl.int32), 1, tl.max(skipped.to(tl.int32)) != 0)
