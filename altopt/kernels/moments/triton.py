"""The `triton` backend."""

from collections.abc import Sequence
from functools import partial

import triton
import triton.language as tl

from altopt.kernels.codec import BLOCK_SIZE, DROPPED_BITS, ONE_BITS
from altopt.kernels.moments.resting import LARGEST_FLOAT_BITS, LARGEST_RATIO, MANTISSA, ROUNDS_UP
from altopt.kernels.moments.spec import CONVERT_RECORD, ConvertJob
from altopt.kernels.plan import Plan
from altopt.kernels.triton.codec import BLOCK, absmax_of, decode, encode_under
from altopt.kernels.triton.random import MOMENT_ROUNDING, stream_key
from altopt.kernels.triton.records import fields, launch, locate, read_pointer

_CODES, _ABSMAX, _VALUES, _SIZE = fields(CONVERT_RECORD, "moments.m moments.m_absmax m size")
_POSITION, _STEP, _OFFSET = fields(CONVERT_RECORD, "seed.position seed.step seed.offset")
_BLOCKS = 4
_ONE_BITS, _DROPPED_BITS, _MANTISSA, _ROUNDS_UP = map(tl.constexpr, (ONE_BITS, DROPPED_BITS, MANTISSA, ROUNDS_UP))
_LARGEST_FLOAT_BITS, _LARGEST_RATIO = tl.constexpr(LARGEST_FLOAT_BITS), tl.constexpr(LARGEST_RATIO)


def _convert(plan: Plan, jobs: Sequence[ConvertJob], encodes: bool) -> None:
    rows, programs = [job.row() for job in jobs], [-(-job.m.numel() // (_BLOCKS * BLOCK_SIZE)) for job in jobs]
    constants = {"ENCODES": encodes, "BLOCKS": _BLOCKS, "num_warps": 4}
    launch(plan, _convert_kernel, CONVERT_RECORD, rows, programs, constants)


decode_moments, encode_moments = partial(_convert, encodes=False), partial(_convert, encodes=True)


@triton.jit
def _convert_kernel(table: tl.tensor, ENCODES: tl.constexpr, BLOCKS: tl.constexpr) -> None:
    record, program = locate(table)
    size = tl.load(record + _SIZE)
    blocks = program * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    at = blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside, block_inside = at < size, blocks * BLOCK < size
    m_codes, m_absmax, m_values = _pointers(record, at, blocks, 0)
    v_codes, v_absmax, v_values = _pointers(record, at, blocks, 1)
    m_old, v_old = tl.load(m_codes, inside, 0), tl.load(v_codes, inside, 0)
    m_scale, v_scale = tl.load(m_absmax, block_inside, 0.0), tl.load(v_absmax, block_inside, 0.0)
    m_decoded, v_decoded = decode(m_old, m_scale, True), decode(v_old, v_scale, False)
    if ENCODES:
        key = stream_key(tl.load(record + _POSITION), tl.load(record + _STEP), MOMENT_ROUNDING)
        block_starts = (tl.load(record + _OFFSET) + blocks * BLOCK).to(tl.uint32)
        m, v = tl.load(m_values, inside, 0.0), tl.load(v_values, inside, 0.0)
        rests = (m == m_decoded) & (v == v_decoded) & (v > 0)
        m_new, m_scale = _encode(m, rests, m_old, m_scale, key, block_starts, True)
        v_new, v_scale = _encode(v, rests, v_old, v_scale, key, block_starts, False)
        tl.debug_barrier()  # Every thread has read the old scales.
        tl.store(m_codes, m_new, inside)
        tl.store(v_codes, v_new, inside)
        tl.store(m_absmax, m_scale, block_inside)
        tl.store(v_absmax, v_scale, block_inside)
    else:
        tl.store(m_values, m_decoded, inside)
        tl.store(v_values, v_decoded, inside)


@triton.jit
def _pointers(
    record: tl.tensor, at: tl.tensor, blocks: tl.tensor, SECOND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A moment's codes, scales and values. Each field of the second moment follows that of the first."""
    codes = read_pointer(record + _CODES + SECOND, tl.uint8) + at
    scales = read_pointer(record + _ABSMAX + SECOND, tl.float32) + blocks
    return codes, scales, read_pointer(record + _VALUES + SECOND, tl.float32) + at


@triton.jit
def _encode(
    values: tl.tensor,
    rests: tl.tensor,
    codes: tl.tensor,
    old: tl.tensor,
    key: tl.tensor,
    block_starts: tl.tensor,
    SIGNED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The new codes and scales, given the old ones; `resting.py` is the oracle."""
    largest = absmax_of(tl.where(rests, tl.minimum(tl.abs(values), old), values))
    start = old.to(tl.int32, bitcast=True)
    bits = start + ((largest.to(tl.int32, bitcast=True) - start + _MANTISSA) & ~_MANTISSA)
    in_octaves = tl.minimum(bits, _LARGEST_FLOAT_BITS).to(tl.float32, bitcast=True)
    scales = tl.where(tl.max(rests.to(tl.int32), axis=1, keep_dims=True) != 0, in_octaves, largest)

    wide, ratios = codes.to(tl.int32), tl.minimum(tl.div_rn(old, scales), _LARGEST_RATIO)
    magnitudes = (((wide & 0x7F if SIGNED else wide) << _DROPPED_BITS) + _ONE_BITS).to(tl.float32, bitcast=True) - 1.0
    noise = tl.where(ratios > 1, _ROUNDS_UP, 0)
    levels = ((magnitudes * ratios + 1.0).to(tl.int32, bitcast=True) - _ONE_BITS + noise) >> _DROPPED_BITS
    carried = levels | (wide & 0x80) if SIGNED else tl.maximum(levels, 1)
    return tl.where(rests, carried.to(tl.uint8), encode_under(scales, values, key, block_starts, SIGNED)), scales
