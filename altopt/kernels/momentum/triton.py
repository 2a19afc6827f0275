"""The `triton` backend: one launch for all tensors of one kind. A tile holds one block in each row."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from altopt.kernels import nibbles
from altopt.kernels.momentum.spec import BLOCK_SIZES, MOMENTUM_RECORD, MomentumJob
from altopt.kernels.operands import address
from altopt.kernels.plan import Plan
from altopt.kernels.triton.codec import absmax_of, decode, encode
from altopt.kernels.triton.numerics import is_finite, narrow, widen
from altopt.kernels.triton.random import MOMENT_ROUNDING, random_bits, stream_key
from altopt.kernels.triton.records import Launches, fields, locate, read_double, read_pointer

_GRAD, _MOMENTUM, _ABSMAX, _DIRECTION, _NORMS = fields(MOMENTUM_RECORD, "grad momentum absmax direction norms")
_SKIPPED, _SIZE, _NESTEROV, _BETA = fields(MOMENTUM_RECORD, "skipped size nesterov beta")
_POSITION, _STEP, _OFFSET = fields(MOMENTUM_RECORD, "seed.position seed.step seed.offset")
_TOP = tl.constexpr(nibbles.TOP)
_SPAN = 4096


def momentum_update(plan: Plan, jobs: Sequence[MomentumJob], skipped: Tensor) -> None:
    launches = Launches()
    for index, job in enumerate(jobs):
        aligned = (address(job.grad) | address(job.momentum) | address(job.direction) | len(job.grad)) % 16 == 0
        row, programs = job.row(address(skipped) + 4 * index), -(-len(job.grad) // _SPAN)
        kind = {"GRAD": job.grad.dtype, "DIRECTION": job.direction.dtype, "BITS": job.bits, "ALIGNED": aligned}
        tiling = {"BLOCK": BLOCK_SIZES[job.bits], "SPAN": _SPAN, "num_warps": 8}
        launches.add(_momentum_kernel, MOMENTUM_RECORD, row, programs, **kind, **tiling)
    launches.add_to(plan)


@triton.jit
def _momentum_kernel(
    table: tl.tensor,
    GRAD: tl.constexpr,
    DIRECTION: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGNED: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    PACKING: tl.constexpr = 2 if BITS == 4 else 1
    MULTIPLE: tl.constexpr = 16 if ALIGNED else PACKING
    record, program = locate(table)
    start, blocks = program * SPAN, tl.arange(0, SPAN // BLOCK)[:, None]
    multiples = tl.minimum(tl.load(record + _SIZE) - start, SPAN).to(tl.int32) // MULTIPLE
    at = blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    stored_at = blocks * (BLOCK // PACKING) + tl.arange(0, BLOCK // PACKING)[None, :]
    inside, block_inside = at < multiples * MULTIPLE, blocks * BLOCK < multiples * MULTIPLE
    stored_inside = stored_at < multiples * (MULTIPLE // PACKING)
    stored = read_pointer(record + _MOMENTUM, tl.float32 if BITS == 32 else tl.uint8, ALIGNED)
    stored += program * (SPAN // PACKING) + stored_at
    absmaxes = read_pointer(record + _ABSMAX, tl.float32) + program * (SPAN // BLOCK) + blocks

    grad = widen(tl.load(read_pointer(record + _GRAD, GRAD, ALIGNED) + start + at, inside, 0.0))
    m = tl.load(stored, stored_inside, 0)
    if BITS == 8:
        m = decode(m, tl.load(absmaxes, block_inside, 0.0), True)
    elif BITS == 4:
        m = _decode_nibbles(m, tl.load(absmaxes, block_inside, 0.0))
    tl.debug_barrier()  # A warp may overwrite what another one loads.

    gain, usable = (1.0 - read_double(record + _BETA)).to(tl.float32), is_finite(grad * grad)
    m = tl.where(usable, m + gain * (grad - m), m)
    direction = tl.where(usable, m + tl.where(tl.load(record + _NESTEROV) != 0, gain, 0.0) * (grad - m), 0.0)
    tl.store(read_pointer(record + _DIRECTION, DIRECTION, ALIGNED) + start + at, narrow(direction, DIRECTION), inside)
    largest = absmax_of(direction)
    scaled = direction * (1.0 / largest)
    norms = largest * tl.sqrt(tl.sum(scaled * scaled, axis=1, keep_dims=True))
    tl.store(read_pointer(record + _NORMS, tl.float32) + program * (SPAN // BLOCK) + blocks, norms, block_inside)

    key = stream_key(tl.load(record + _POSITION), tl.load(record + _STEP), MOMENT_ROUNDING)
    first = (tl.load(record + _OFFSET) + start).to(tl.uint32)
    if BITS == 8:
        m, absmax = encode(m, key, first + (blocks * BLOCK).to(tl.uint32), True)
    elif BITS == 4:
        m, absmax = _encode_nibbles(m, random_bits(key, first + at.to(tl.uint32)))
    if BITS != 32:
        tl.store(absmaxes, absmax, block_inside)
    tl.store(stored, m, stored_inside)
    tl.store(read_pointer(record + _SKIPPED, tl.int32), 1, tl.max((~usable).to(tl.int32)) != 0)


@triton.jit
def _decode_nibbles(codes: tl.tensor, absmax: tl.tensor) -> tl.tensor:
    wide = codes.to(tl.int32)
    levels = tl.interleave(wide << 28 >> 28, wide << 24 >> 28)
    return levels.to(tl.float32) * (absmax * (1 / _TOP))


@triton.jit
def _encode_nibbles(values: tl.tensor, noise: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    absmax = absmax_of(values)
    scaled = tl.abs(values) * (_TOP / absmax) + (noise & 0xFFFF).to(tl.float32) * (1 / 65536)
    magnitudes = tl.minimum(scaled.to(tl.int32), _TOP)
    levels = tl.where(values < 0, -magnitudes, magnitudes) & 15
    low, high = tl.split(tl.reshape(levels, (values.shape[0], values.shape[1] // 2, 2)))
    return (low | high << 4).to(tl.uint8), absmax
