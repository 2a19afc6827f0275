"""Tables of records: one launch serves many jobs of uneven sizes.

A table is the number of jobs, the words in a record, each job's first program, and the records. As all sizes and
numbers travel in it, a kernel is compiled once for each set of constexprs and never again.
"""

import contextlib
import functools
import itertools
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from altopt.kernels.jobs.tables import upload
from altopt.kernels.triton.numerics import TRITON_DTYPES

_Launch = tuple[Any, Sequence[bytes], Sequence[int], tuple[Any, ...], dict[str, Any]]


def launch(
    kernel: Any, records: Sequence[bytes], programs: Sequence[int], device: torch.device, *args: Any, **constants: Any
) -> None:
    """Run `kernel(table, *args, **constants)` with `programs[i]` programs, perhaps none, for `records[i]`."""
    _launch_all([(kernel, records, programs, args, constants)], device)


class Launches:
    """Gathers jobs into one launch for each kind, in order of first appearance. One upload serves them all.

    A kind is a named tuple of the kernel's constexprs and launch options, with torch's dtypes for Triton's.
    """

    def __init__(self) -> None:
        self._by_kind: dict[tuple[int, Any], tuple[Any, list[bytes], list[int]]] = {}

    def add(self, kernel: Any, kind: Any, record: bytes, programs: int) -> None:
        _, records, counts = self._by_kind.setdefault((id(kernel), kind), (kernel, [], []))
        records.append(record)
        counts.append(programs)

    def run(self, device: torch.device) -> None:
        _launch_all(((*work, (), _constants(kind)) for (_, kind), work in self._by_kind.items()), device)


@functools.lru_cache(maxsize=None, typed=True)
def _constants(kind: Any) -> dict[str, Any]:
    return {name: TRITON_DTYPES.get(value, value) for name, value in kind._asdict().items()}


def _launch_all(launches: Iterable[_Launch], device: torch.device) -> None:
    tables, calls = bytearray(), []
    for kernel, records, programs, args, constants in launches:
        *firsts, total = itertools.accumulate(programs, initial=0)
        if total:
            calls.append((kernel[(total,)], len(tables) // 8, args, constants))
            tables += array("q", [len(records), len(records[0]) // 8, *firsts])
            tables += b"".join(records)
            tables += bytes(len(tables) % 16)  # Triton would compile again for a table that is aligned otherwise.
    if calls:
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            words = upload(bytes(tables), device)
            for call, start, args, constants in calls:
                call(words[start:] if start else words, *args, **constants)


@triton.jit
def locate(table: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A pointer to this program's record, and its int64 index among that job's programs."""
    program = tl.program_id(0)
    count = tl.load(table)
    low = count * 0
    high = count
    while high - low > 1:
        middle = (low + high) >> 1
        reached = tl.load(table + 2 + middle) <= program
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return table + 2 + count + low * tl.load(table + 1), program - tl.load(table + 2 + low)


@triton.jit
def read_float(field: tl.tensor) -> tl.tensor:
    """A double of a record, as fp32. Integers are read by `tl.load`."""
    return tl.load(field).to(tl.float64, bitcast=True).to(tl.float32)


@triton.jit
def read_pointer(field: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr = False) -> tl.tensor:
    """With `ALIGNED` the host has seen that the address is a multiple of 16, which allows wide accesses."""
    # Rounding, unlike a bare hint, makes a false promise go wrong in the interpreter too.
    if ALIGNED:
        pointer = tl.multiple_of((tl.load(field) & -16).to(tl.pointer_type(DTYPE)), 16)
    else:
        pointer = tl.load(field).to(tl.pointer_type(DTYPE))
    return pointer


@triton.jit
def read_multiple(field: tl.tensor, OF: tl.constexpr) -> tl.tensor:
    """A size or stride that the host has seen to be a multiple of `OF`. Wide accesses need that of masks too."""
    return tl.load(field) // OF * OF
