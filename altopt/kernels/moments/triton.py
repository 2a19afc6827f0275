"""The `triton` backend."""

from collections.abc import Sequence
from functools import partial

import triton
import triton.language as tl

from altopt.kernels.codec import BLOCK_SIZE
from altopt.kernels.moments.spec import CONVERT_RECORD, ConvertJob
from altopt.kernels.plan import Plan
from altopt.kernels.triton.codec import BLOCK, decode, encode
from altopt.kernels.triton.random import MOMENT_ROUNDING, stream_key
from altopt.kernels.triton.records import fields, launch, locate, read_pointer

_CODES, _ABSMAX, _VALUES, _SIZE = fields(CONVERT_RECORD, "moments.m moments.m_absmax m size")
_POSITION, _STEP, _OFFSET = fields(CONVERT_RECORD, "seed.position seed.step seed.offset")
_BLOCKS = 4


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
    key = stream_key(tl.load(record + _POSITION), tl.load(record + _STEP), MOMENT_ROUNDING)
    block_starts = (tl.load(record + _OFFSET) + blocks * BLOCK).to(tl.uint32)
    for second in tl.static_range(2):  # Each field of the second moment follows that of the first.
        codes = read_pointer(record + _CODES + second, tl.uint8) + at
        absmaxes = read_pointer(record + _ABSMAX + second, tl.float32) + blocks
        values = read_pointer(record + _VALUES + second, tl.float32) + at
        if ENCODES:
            encoded, absmax = encode(tl.load(values, inside, 0.0), key, block_starts, second == 0)
            tl.store(codes, encoded, inside)
            tl.store(absmaxes, absmax, block_inside)
        else:
            decoded = decode(tl.load(codes, inside, 0), tl.load(absmaxes, block_inside, 0.0), second == 0)
            tl.store(values, decoded, inside)
