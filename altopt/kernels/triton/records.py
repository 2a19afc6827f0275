"""Tables of records: one launch serves many jobs of uneven sizes.

A table is the number of jobs, the fields in a record, each job's first program, and the records. As all sizes and
numbers travel in it, a kernel is compiled once for each set of constexprs and never again.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from altopt.kernels.plan import Plan
from altopt.kernels.records import Record, Table
from altopt.kernels.triton.numerics import TRITON_DTYPES


def fields(record: Record, names: str) -> list[Any]:
    """The indices of some fields, for a kernel to read."""
    return [tl.constexpr(record.index(name)) for name in names.split()]


def launch(
    plan: Plan, kernel: Any, record: Record, rows: Sequence[Any], programs: Sequence[int], constants: dict[str, Any]
) -> None:
    """Add `kernel(table, **constants)` with `programs[i]` programs, perhaps none, for `rows[i]`.

    Dtypes among the constants are torch's.
    """
    constants = {name: TRITON_DTYPES.get(value, value) for name, value in constants.items()}

    def start(table: Table, span: slice, total: int) -> None:
        kernel[(total,)](table.on_device[span.start // 8 :] if span.start else table.on_device, **constants)

    if any(programs):
        plan.launch(start, record, rows, programs)


class Launches:
    """It gathers jobs into one launch for each kernel and set of constants, in order of first appearance."""

    def __init__(self) -> None:
        self._work: dict[tuple[Any, ...], tuple[Any, Record, list[Any], list[int], dict[str, Any]]] = {}

    def add(self, kernel: Any, record: Record, row: Sequence[Any], programs: int, **constants: Any) -> None:
        key = id(kernel), *constants.values()
        _, _, rows, counts, _ = self._work.setdefault(key, (kernel, record, [], [], constants))
        rows.append(row)
        counts.append(programs)

    def add_to(self, plan: Plan) -> None:
        for work in self._work.values():
            launch(plan, *work)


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
def read_double(field: tl.tensor) -> tl.tensor:
    """A table's words are int64, so a double needs a cast of its bits, and an integer only `tl.load`."""
    return tl.load(field).to(tl.float64, bitcast=True)


@triton.jit
def read_float(field: tl.tensor) -> tl.tensor:
    return read_double(field).to(tl.float32)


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
