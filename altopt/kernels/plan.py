"""A plan: kernel launches and torch calls, written down once over operands and then run on real tensors."""

import contextlib
import functools
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from altopt.kernels.backends import Backend
from altopt.kernels.operands import ALIGNMENT, OFFSET_BITS, AddressSpace, Number, View, address, map_leaves
from altopt.kernels.precision import full_precision
from altopt.kernels.records import Record, Start, Table
from altopt.kernels.tensors import check_addressable

_SCRATCH, _FLAGS = 1, 2
"""Their indices among a run's tensors. Index 0 is the null pointer, and the caller's tensors follow."""
_SCRATCH_ALIGNMENT = 256

Item = TypeVar("Item")


class Run(NamedTuple):
    """One run of a plan. It has its memory, and has written nothing yet."""

    actions: list[Callable[[], object]]
    tensors: list[Any]
    """Keeps alive what the kernels will reach by address."""
    calls_torch: bool

    @property
    def flags(self) -> Tensor:
        return self.tensors[_FLAGS]

    def execute(self) -> None:
        device = self.flags.device
        with (
            torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext(),
            full_precision(device) if self.calls_torch else contextlib.nullcontext(),
        ):
            for action in self.actions:
                action()


class Plan:
    """Work on one device. It holds no real tensor."""

    def __init__(self, backend: Backend, device: torch.device, weight_bytes: int = 0) -> None:
        self.backend, self.device = backend, device
        self.weight_bytes = weight_bytes
        """Of all the weights that it steps. Scratch may be a small share of that."""
        self.flag_names: list[str] = []
        self._space, self._remainders, self._elsewhere = AddressSpace(), [0, 0, 0], set[int]()
        self._scratch_used = self._scratch_bytes = self._spare_bytes = self._number_count = 0
        self._copies_back: list[tuple[Tensor, Tensor]] = []
        self._actions: list[tuple[Callable[..., object], Any]] = []
        """A launch has the slice of the table that holds its records, and a call has its arguments."""
        self._table = bytearray()
        self._address_fields: list[int] = []
        self._number_fields: dict[str, list[tuple[int, int, float]]] = {"int": [], "double": []}

    def operand(self, tensor: Tensor, name: str = "a tensor") -> Tensor:
        """What stands for `tensor`. Each run takes its tensors in the order of these calls."""
        check_addressable(name, tensor)
        index, remainder = len(self._remainders), tensor.data_ptr() % ALIGNMENT
        if remainder % tensor.itemsize:  # As when a file is mapped. A placeholder can count only whole elements.
            remainder = tensor.itemsize
        self._remainders.append(remainder)
        if tensor.device != self.device:
            self._elsewhere.add(index)
        return self._space.operand((index << OFFSET_BITS) + remainder, tensor.dtype, tensor.shape, tensor.stride())

    def number(self) -> Any:
        """What stands for a number. Each run takes its numbers in the order of these calls."""
        self._number_count += 1
        return Number(self._number_count - 1)

    def times(self, number: Any, factor: float) -> Any:
        """What stands for a multiple of a number."""
        return replace(number, factor=number.factor * factor)

    def flags(self, names: Sequence[str]) -> Tensor:
        """An int32 for each name, which starts at 0. A kernel sets it to 1 if it skips entries that are not finite."""
        self.flag_names += names
        start = (_FLAGS << OFFSET_BITS) + 4 * (len(self.flag_names) - len(names))
        return self._space.operand(start, torch.int32, (len(names),), (1,))

    def scratch(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        """Contiguous and uninitialised. It lasts until the innermost `scope` ends."""
        start = (_SCRATCH << OFFSET_BITS) + self._scratch_used
        self._scratch_used += -(-math.prod(shape) * dtype.itemsize // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        self._scratch_bytes = max(self._scratch_bytes, self._scratch_used)
        return self._space.operand(start, dtype, shape, _strides(tuple(shape)))

    def is_dense(self, operand: Tensor) -> bool:
        """Whether it is contiguous and on the plan's device."""
        return operand.is_contiguous() and address(operand) >> OFFSET_BITS not in self._elsewhere

    def dense(self, operand: Tensor, *, written: bool = False) -> Tensor:
        """`operand` if it is dense, or else a copy in scratch. A `written` copy goes back when the `scope` ends."""
        if self.is_dense(operand):
            return operand
        copy = self.scratch(operand.shape, operand.dtype)
        self.call(_copy, copy, operand)
        if written:
            self._copies_back.append((operand, copy))
        return copy

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Scratch that is taken inside is free again afterwards."""
        used, outer, self._copies_back = self._scratch_used, self._copies_back, []
        yield
        for operand, copy in self._copies_back:
            self.call(_copy, operand, copy)
        self._scratch_used, self._copies_back = used, outer

    def call(self, function: Callable[..., object], *arguments: Any, temporary_bytes: int = 0) -> None:
        """Add a torch call or a collective. It gets real tensors and numbers for the operands among its arguments.

        It should work in scratch. If it must allocate, `temporary_bytes` is the most that it holds at once.
        """
        self._spare_bytes = max(self._spare_bytes, temporary_bytes)
        self._actions.append((function, map_leaves(self._as_view, arguments)))

    def launch(self, start: Start, record: Record, rows: Sequence[Sequence[Any]], header: bytes = b"") -> None:
        """Add a kernel launch. Each row has the values of the record's fields."""
        begin = len(self._table)
        self._table += header
        for row in rows:
            first, values = len(self._table) // 8, list(row)
            self._address_fields += [first + field for field in record.pointers]
            for field in [field for field, value in enumerate(row) if type(value) is Number]:
                self._number_fields[record.fields[field][0]].append(
                    (first + field, row[field].index, row[field].factor)
                )
                values[field] = 0
            self._table += record.pack(*values)
        self._actions.append((start, slice(begin, len(self._table))))
        self._table += bytes(len(self._table) % 16)  # Triton would compile again for a table that is aligned otherwise.

    def bind(self, tensors: Sequence[Tensor], numbers: Sequence[float], addresses: Sequence[int] = ()) -> Run:
        """Take all memory for a run on tensors that are laid out as the operands are. `addresses` saves asking them."""
        table, (at, tensor, offset), integers, doubles, factors = self._linked
        scratch = torch.empty(self._scratch_bytes, dtype=torch.uint8, device=self.device)
        flags = torch.zeros(len(self.flag_names), dtype=torch.int32, device=self.device)
        pointers = [0, scratch.data_ptr(), flags.data_ptr(), *(addresses or map(Tensor.data_ptr, tensors))]
        starts = np.frombuffer(struct.pack(f"{len(pointers)}q", *pointers), np.int64)  # Twice as fast as np.array.
        values, fields = np.array(numbers, np.float64), table.copy()
        fields[at] = starts[tensor] + offset
        fields[integers[0]] = values[integers[1]]
        fields.view(np.float64)[doubles[0]] = values[doubles[1]] * factors
        filled, real = Table(fields.tobytes(), self.device), [None, scratch, flags, *tensors]

        def resolved(leaf: Any) -> Any:
            if type(leaf) is View:
                return leaf.of(real[leaf.tensor])  # type: ignore[arg-type]
            return numbers[leaf.index] * leaf.factor if type(leaf) is Number else leaf

        actions: list[Callable[[], object]] = [
            functools.partial(action, *((filled, given) if type(given) is slice else map_leaves(resolved, given)))
            for action, given in self._actions
        ]
        if self._spare_bytes:  # Freed at once: a GPU's allocator keeps it, and hands it out to the temporaries.
            torch.empty(self._spare_bytes, dtype=torch.uint8, device=self.device)
        return Run(actions, real, any(type(given) is not slice for _, given in self._actions))

    @functools.cached_property
    def _linked(self) -> tuple[np.ndarray, ...]:
        """The table; its addresses, with the tensor and offset of each; its integers, doubles and their factors."""
        self._space.check_unwritten()
        table, at = np.frombuffer(bytes(self._table), np.int64), np.array(self._address_fields, np.int64)
        tensor, offset = np.divmod(table[at], 1 << OFFSET_BITS)
        if self._elsewhere.intersection(tensor.tolist()):
            raise ValueError(f"a kernel on {self.device} was given a tensor on another device")
        integers, doubles = (np.array(each, np.float64).reshape(-1, 3).T for each in self._number_fields.values())
        addresses = np.stack([at, tensor, offset - np.array(self._remainders)[tensor]])
        return table, addresses, integers[:2].astype(np.int64), doubles[:2].astype(np.int64), doubles[2].copy()

    def _as_view(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        index, offset = divmod(address(leaf), 1 << OFFSET_BITS)
        return View(index, offset - self._remainders[index], leaf.shape, leaf.stride(), leaf.dtype)


@torch.no_grad()
def run_now(backend: Backend, write: Callable[..., object], *arguments: Any) -> Tensor:
    """Run the plan that `write(plan, *arguments)` writes, given operands for the tensors there. Returns its flags."""
    operands: dict[Tensor, Any] = {}
    map_leaves(lambda leaf: isinstance(leaf, Tensor) and operands.setdefault(leaf), arguments)
    plan = Plan(backend, next(iter(operands)).device)
    for tensor in operands:
        if tensor.device != plan.device:
            raise ValueError(f"the tensors are on both {plan.device} and {tensor.device}")
        operands[tensor] = plan.operand(tensor)
    with plan.scope():
        write(plan, *map_leaves(lambda leaf: operands[leaf] if isinstance(leaf, Tensor) else leaf, arguments))
    run = plan.bind(list(operands), ())
    run.execute()
    return run.flags


def batches(items: Sequence[Item], sizes: Sequence[int], room: float) -> list[list[Item]]:
    """Runs of items that fit into `room` together, so that each run can use the same scratch."""
    result: list[list[Item]] = []
    used = 0
    for item, size in zip(items, sizes, strict=True):
        if not result or used + size > room:
            result.append([])
            used = 0
        result[-1].append(item)
        used += size
    return result


def _copy(target: Tensor, source: Tensor) -> None:
    target.copy_(source, non_blocking=True)


@functools.lru_cache(maxsize=4096)
def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
