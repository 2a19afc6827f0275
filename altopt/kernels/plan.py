"""A plan: kernel launches and torch calls, written down once over operands and then run on real tensors."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from altopt.kernels.backends import Backend
from altopt.kernels.operands import ALIGNMENT, OFFSET_BITS, AddressSpace, Number, View, address, map_leaves, tensors_in
from altopt.kernels.precision import full_precision
from altopt.kernels.records import Record, Start, Table
from altopt.kernels.tensors import check_addressable

_SCRATCH, _FLAGS, _GIVEN = 1, 2, 3
"""Indices among a run's tensors. Index 0 is the null pointer, and the caller's tensors begin at the last."""
_SCRATCH_ALIGNMENT = 256

Item = TypeVar("Item")


class Run(NamedTuple):
    """One run of a plan. It has its memory, and has written nothing yet."""

    actions: list[Callable[[], object]]
    tensors: list[Any]
    """This list keeps alive what the kernels will reach by address."""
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


class _Call(NamedTuple):
    function: Callable[..., object]
    arguments: Any
    serves: list[int]
    """The indices of the tensors for whose sake it runs."""


class _Launch(NamedTuple):
    start: Start
    record: Record
    span: slice
    """Its bytes of the table: a header if it has `programs`, and then `rows` records."""
    rows: int
    programs: Sequence[int]
    size: int
    """The sum of `programs` if it has them, or else `rows`."""

    def without(self, resting: np.ndarray, placeholders: np.ndarray, fields: np.ndarray) -> "_Launch":
        """Rewrite its part of `fields`, leaving out the records that point into a resting tensor."""
        begin, stop = self.span.start // 8, self.span.stop // 8
        records = slice(stop - self.rows * len(self.record), stop)
        tensors = placeholders[records].reshape(self.rows, -1)[:, self.record.pointers] >> OFFSET_BITS
        kept = ~resting[tensors].any(axis=1)
        programs, rows = list(itertools.compress(self.programs, kept)), fields[records].reshape(self.rows, -1)[kept]
        words = np.concatenate([np.array(self.record.header(programs), np.int64), rows.ravel()])
        fields[begin : begin + len(words)] = words
        span = slice(self.span.start, self.span.start + words.nbytes)
        return _Launch(self.start, self.record, span, len(rows), programs, sum(programs) if programs else len(rows))


class Plan:
    """Work on one device. It holds no real tensor."""

    def __init__(self, backend: Backend, device: torch.device, weight_bytes: int = 0) -> None:
        self.backend, self.device = backend, device
        self.weight_bytes = weight_bytes
        """The size of all the weights that it steps. Scratch may be a small share of that."""
        self.flag_names: list[str] = []
        self.inseparable: list[Any] = []
        """Indices of the caller's tensors that one call needs, so that all of them must rest or none."""
        self._space, self._remainders, self._elsewhere = AddressSpace(), [0] * _GIVEN, set[int]()
        self._scratch_used = self._scratch_bytes = self._spare_bytes = self._number_count = 0
        self._copies_back: list[tuple[Tensor, Tensor]] = []
        self._actions: list[_Call | _Launch] = []
        self._table = bytearray()
        self._address_fields: list[int] = []
        self._number_fields: dict[str, list[tuple[int, int, float]]] = {"int": [], "double": []}

    def operand(self, tensor: Tensor, name: str = "a tensor") -> Tensor:
        """Return the operand that stands for `tensor`. Each run takes its tensors in the order of these calls."""
        check_addressable(name, tensor)
        if tensor.device != self.device:
            self._elsewhere.add(len(self._remainders))
        return self.operand_like(tensor.dtype, tensor.shape, tensor.stride(), tensor.data_ptr())

    def operand_like(self, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], pointer: int) -> Tensor:
        """`operand` for a tensor on the plan's device that need not exist yet, and is aligned as `pointer` is."""
        # A mapped file can put a tensor at any byte, but a placeholder counts only whole elements.
        self._remainders.append(dtype.itemsize if pointer % dtype.itemsize else pointer % ALIGNMENT)
        start = (len(self._remainders) - 1 << OFFSET_BITS) + self._remainders[-1]
        return self._space.operand(start, dtype, shape, strides)

    def number(self, kind: type = float) -> Any:
        """Return a placeholder for a number. Each run takes its numbers in the order of these calls."""
        self._number_count += 1
        return Number(self._number_count - 1, kind)

    def times(self, number: Any, factor: float) -> Any:
        """Return a placeholder for a multiple of a number."""
        return replace(number, factor=number.factor * factor)

    def flags(self, names: Sequence[str]) -> Tensor:
        """An int32 for each name, which starts at 0. A kernel sets it to 1 if it skips entries that are not finite."""
        self.flag_names += names
        start = (_FLAGS << OFFSET_BITS) + 4 * (len(self.flag_names) - len(names))
        return self._space.operand(start, torch.int32, (len(names),), (1,))

    def scratch(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        """Return a contiguous, uninitialised operand, which lasts until the innermost `scope` ends."""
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

    def call(
        self,
        function: Callable[..., object],
        *arguments: Any,
        temporary_bytes: int = 0,
        serves: Sequence[Tensor] | None = None,
    ) -> None:
        """Add a torch call or a collective. It gets real tensors and numbers for the operands among its arguments.

        It should work in scratch. If it must allocate, `temporary_bytes` is the most that it holds at once. A run skips
        it if the tensors that it takes rest. A call on the scratch of several parameters, which reads no gradient and
        writes nothing else, lists the tensors that it `serves`: it is skipped if there are some, and all of them rest.
        """
        self._spare_bytes = max(self._spare_bytes, temporary_bytes)
        operands = tensors_in(arguments) if serves is None else serves
        given = [index for each in operands if (index := address(each) >> OFFSET_BITS) >= _GIVEN]
        if serves is None:
            self.inseparable.append([index - _GIVEN for index in given])
        self._actions.append(_Call(function, map_leaves(self._as_view, arguments), given))

    def launch(self, start: Start, record: Record, rows: Sequence[Sequence[Any]], programs: Sequence[int] = ()) -> None:
        """Add a kernel launch. Each row has the values of the record's fields, and for Triton a number of programs."""
        begin = len(self._table)
        self._table += np.array(record.header(programs), np.int64).tobytes()
        for row in rows:
            first, values = len(self._table) // 8, list(row)
            self._address_fields += [first + field for field in record.pointers]
            for field, number in [(field, value) for field, value in enumerate(row) if type(value) is Number]:
                self._number_fields[record.fields[field][0]].append((first + field, number.index, number.factor))
                values[field] = 0
            self._table += record.pack(*values)
        span = slice(begin, len(self._table))
        self._actions.append(_Launch(start, record, span, len(rows), programs, sum(programs) or len(rows)))
        self._table += bytes(len(self._table) % 16)  # Triton would compile again for a table that is aligned otherwise.

    def bind(self, tensors: Sequence[Tensor], numbers: Any, addresses: Any = None, resting: Sequence[bool] = ()) -> Run:
        """Take all memory for a run on tensors that are laid out as the operands are. `addresses` saves asking them.

        If given, `resting` has a flag for each tensor, which keeps the run away from it.
        """
        table, (at, tensor, offset), integers, doubles, factors = self._linked
        # Work on scratch alone may go on for resting tensors. Stray bytes could be subnormal there, which is slow.
        allocate = torch.zeros if resting else torch.empty
        scratch = allocate(self._scratch_bytes, dtype=torch.uint8, device=self.device)
        flags = torch.zeros(len(self.flag_names), dtype=torch.int32, device=self.device)
        addresses = list(map(Tensor.data_ptr, tensors)) if addresses is None else addresses
        starts = np.concatenate([(0, scratch.data_ptr(), flags.data_ptr()), addresses])
        values, fields = np.asarray(numbers, np.float64), table.copy()
        fields[at] = starts[tensor] + offset
        fields[integers[0]] = values[integers[1]]
        fields.view(np.float64)[doubles[0]] = values[doubles[1]] * factors
        chosen = self._without(np.array([False] * _GIVEN + list(resting)), fields) if resting else self._actions
        filled, real = Table(fields.tobytes(), self.device), [None, scratch, flags, *tensors]

        def resolved(leaf: Any) -> Any:
            if type(leaf) is View:
                return leaf.of(real[leaf.tensor])  # type: ignore[arg-type]
            return leaf.kind(values[leaf.index] * leaf.factor) if type(leaf) is Number else leaf

        actions: list[Callable[[], object]] = [
            functools.partial(each.function, *map_leaves(resolved, each.arguments))
            if isinstance(each, _Call)
            else functools.partial(each.start, filled, each.span, each.size)
            for each in chosen
        ]
        if self._spare_bytes:  # This is freed at once, and a GPU's allocator keeps it for the temporaries.
            torch.empty(self._spare_bytes, dtype=torch.uint8, device=self.device)
        return Run(actions, real, _Call in map(type, chosen))

    def _without(self, resting: np.ndarray, fields: np.ndarray) -> list[_Call | _Launch]:
        chosen: list[_Call | _Launch] = []
        for action in self._actions:
            if isinstance(action, _Call):
                chosen += [] if action.serves and resting[action.serves].all() else [action]
            elif (launch := action.without(resting, self._linked[0], fields)).size:
                chosen.append(launch)
        return chosen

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
    operands: dict[Tensor, Any] = dict.fromkeys(tensors_in(arguments))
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
