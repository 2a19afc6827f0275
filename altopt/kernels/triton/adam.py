"""The Adam update: one launch for all tensors of one kind."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from altopt.kernels.jobs.adam import ADAM_RECORD, BLOCK_SIZE, AdamJob
from altopt.kernels.triton.codec import decode, encode
from altopt.kernels.triton.numerics import widen
from altopt.kernels.triton.random import MOMENT_ROUNDING, WEIGHT_ROUNDING, moment_noise, stream_key
from altopt.kernels.triton.records import Launches, locate, read_float, read_pointer, words
from altopt.kernels.triton.update import adam_direction, moved_weight, read_adam_rule

_BLOCK = tl.constexpr(BLOCK_SIZE)
_SPAN = 32 * BLOCK_SIZE

_GRAD, _TARGET, _M, _V, _M_ABSMAX, _V_ABSMAX = words(ADAM_RECORD, "grad target m v m_absmax v_absmax")
_GRAD_SCALE, _SKIPPED, _SIZE, _RULE, _LR, _KEEP = words(ADAM_RECORD, "grad_scale skipped size beta1 lr keep")
_POSITION, _STEP, _OFFSET = words(ADAM_RECORD, "position step offset")


class _Kind(NamedTuple):
    GRAD: torch.dtype
    TARGET: torch.dtype
    MOVES: bool
    STOCHASTIC: bool
    QUANTIZED: bool
    ALIGNED: bool
    SPAN: int = _SPAN
    BLOCKS: int = 4
    num_warps: int = 4
    maxnreg: int = 128  # With no stated limit, ptxas spills registers to fit more blocks.


def adam_update(jobs: Sequence[AdamJob], skipped: Tensor) -> None:
    launches = Launches()
    for index, job in enumerate(jobs):
        add_adam(launches, job, skipped.data_ptr() + 4 * index)
    launches.run(skipped.device)


def add_adam(launches: Launches, job: AdamJob, flag: int) -> None:
    """`flag` is the address of the job's entry in `skipped`."""
    stochastic = job.move is not None and bool(job.move.stochastic) and job.target.dtype is torch.bfloat16
    quantized = job.moments.m_absmax is not None
    kind = _Kind(job.grad.dtype, job.target.dtype, job.move is not None, stochastic, quantized, is_aligned(job))
    launches.add(_adam_kernel, kind, ADAM_RECORD, job.record(flag), -(-job.target.numel() // _SPAN))


def is_aligned(job: AdamJob) -> bool:
    addresses = job.grad.data_ptr() | job.target.data_ptr() | job.moments.m.data_ptr() | job.moments.v.data_ptr()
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
    first_block = start // _BLOCK
    start = first_block * _BLOCK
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
    gain1, gain2, eps, correction = read_adam_rule(record + _RULE)
    lr, keep = read_float(record + _LR), read_float(record + _KEEP)
    position, step = tl.load(record + _POSITION), tl.load(record + _STEP)
    weight_key, moment_key = stream_key(position, step, WEIGHT_ROUNDING), stream_key(position, step, MOMENT_ROUNDING)
    first_element = (tl.load(record + _OFFSET) + start).to(tl.uint32)

    skipped = tl.zeros((BLOCKS, _BLOCK), tl.int1)
    for tile in range(tl.cdiv(count, BLOCKS * _BLOCK)):
        blocks = tile * BLOCKS + tl.arange(0, BLOCKS)[:, None]
        # No thread takes more than 8 neighbours of any dtype, so all tiles share one layout, a warp for each block.
        at = tl.max_contiguous(blocks * _BLOCK + tl.arange(0, _BLOCK)[None, :], [1, 8])
        inside, block_inside = at < count, blocks * _BLOCK < count
        elements = first_element + at.to(tl.uint32)
        grad = tl.where(inside, widen(tl.load(grads + at, inside)) * grad_scale, 0.0)
        m, v = tl.load(ms + at, inside), tl.load(vs + at, inside)
        if MOVES:
            weight = widen(tl.load(targets + at, inside))
        if QUANTIZED:
            m = decode(m, tl.load(m_absmaxes + blocks, block_inside, 0.0), True)
            v = decode(v, tl.load(v_absmaxes + blocks, block_inside, 0.0), False)
        m, v = tl.where(inside, m, 0.0), tl.where(inside, v, 0.0)

        result, m, v, usable = adam_direction(grad, m, v, gain1, gain2, eps, correction)
        skipped |= ~usable
        if MOVES:
            result = moved_weight(weight, result, lr, keep, weight_key, elements, TARGET, STOCHASTIC)
        tl.store(targets + at, result, inside)
        if QUANTIZED:
            m_noise, v_noise = moment_noise(moment_key, first_element + (blocks * _BLOCK).to(tl.uint32), elements)
            m, m_absmax = encode(m, m_noise, True)
            v, v_absmax = encode(v, v_noise, False)
            tl.store(m_absmaxes + blocks, m_absmax, block_inside)
            tl.store(v_absmaxes + blocks, v_absmax, block_inside)
        tl.store(ms + at, m, inside)
        tl.store(vs + at, v, inside)
    tl.store(read_pointer(record + _SKIPPED, tl.int32), 1, tl.max(skipped.to(tl.int32)) != 0)
