"""The `triton` backend."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from altopt.kernels.codec import BLOCK_SIZE
from altopt.kernels.moments.spec import CONVERT_RECORD, ConvertJob
from altopt.kernels.plan import Plan
from altopt.kernels.triton.codec import BLOCK, decode, encode
from altopt.kernels.triton.random import MOMENT_ROUNDING, stream_key
from altopt.kernels.triton.records import Launches, fields, locate, read_pointer

_CODES, _ABSMAX, _VALUES, _SIZE = fields(CONVERT_RECORD, "moments.m moments.m_absmax m size")
_POSITION, _STEP, _OFFSET = fields(CONVERT_RECORD, "seed.position seed.step seed.offset")


class _Kind(NamedTuple):
    ENCODES: bool
    BLOCKS: int = 4
    num_warps: int = 4


def decode_moments(plan: Plan, jobs: Sequence[ConvertJob]) -> None:
    _convert(plan, jobs, _Kind(ENCODES=False))


def encode_moments(plan: Plan, jobs: Sequence[ConvertJob]) -> None:
    _convert(plan, jobs, _Kind(ENCODES=True))


def _convert(plan: Plan, jobs: Sequence[ConvertJob], kind: _Kind) -> None:
    launches = Launches()
    for job in jobs:
        launches.add(_convert_kernel, kind, CONVERT_RECORD, job.row(), -(-job.m.numel() // (kind.BLOCKS * BLOCK_SIZE)))
    launches.add_to(plan)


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
            tl.store(
                values, decode(tl.load(codes, inside, 0), tl.load(absmaxes, block_inside, 0.0), second == 0), inside
            )
