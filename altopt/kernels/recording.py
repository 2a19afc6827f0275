"""Recording the launches of a step, to run them again on new gradients.

Building and checking a job in Python takes longer than a kernel spends on a small tensor. A recording holds all the
records of a step as one array, and changes the words that differ from step to step in a few array operations.
"""

import contextlib
import itertools
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from altopt.kernels import launches
from altopt.kernels.jobs.rules import NO_PARAMETER, StepNumbers
from altopt.kernels.launches import Launch, Start, Table

ALIGNMENT = 16
"""Kernels are chosen by whether an address is a multiple of this."""

_NUMBERS = struct.Struct(f"=q{len(StepNumbers._fields) - 1}d")
_ALLOCATIONS = ("aten.empty.memory_format", "aten.new_empty.default")
_ZEROS = "aten.zeros.default"
_WORKSPACE, _FLAGS = -2, -1  # Their addresses follow those of the gradients.


@dataclass(frozen=True)
class Recording:
    """It holds no tensor. Those it points to, but for gradients, must stay where and as they were."""

    device: torch.device
    positions: list[int]
    """Of the parameters that it steps."""
    _words: np.ndarray
    _starts: list[tuple[Start, slice]]
    _addresses: np.ndarray
    """Three rows: a word, the tensor that it points into, and how far."""
    _numbers: np.ndarray
    """Three rows: a word, the index of its parameter in `positions`, and which of the `StepNumbers` it is."""
    _workspace_bytes: int
    _flag_count: int

    def run(self, gradients: Sequence[int], numbers: Sequence[StepNumbers], choices: Sequence[int]) -> Tensor:
        """Takes the gradients' addresses, and for each of `positions` an index into `numbers`. Returns the flags."""
        workspace = torch.empty(self._workspace_bytes, dtype=torch.uint8, device=self.device)
        flags = torch.zeros(self._flag_count, dtype=torch.int32, device=self.device)
        word, tensor, distance = self._addresses
        self._words[word] = np.array([*gradients, workspace.data_ptr(), flags.data_ptr()])[tensor] + distance
        packed = np.frombuffer(b"".join([_NUMBERS.pack(*each) for each in numbers]), np.int64)
        word, parameter, number = self._numbers
        self._words[word] = packed[np.array(choices)[parameter] * len(StepNumbers._fields) + number]
        launches.start_all(Table(self._words.tobytes(), self.device), self._starts)
        return flags


@dataclass
class _Temporary:
    """A tensor that the recorded code allocated."""

    address: int
    size: int
    zeroed: bool
    first_launch: int
    last_launch: int = -1
    owner: int = _WORKSPACE
    offset: int = 0


class Recorder(TorchDispatchMode):
    """Watches code run. That can be repeated if, beside launching kernels, it only allocates and takes views."""

    def __init__(self) -> None:
        super().__init__()
        self._launches: list[Launch] = []
        self._temporaries: list[_Temporary] = []
        self._launching = False
        self._computed_in_torch = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        token = launches.listener.set(self._around)
        try:
            with self:
                yield
        finally:
            launches.listener.reset(token)

    @contextlib.contextmanager
    def _around(self, started: Sequence[Launch]) -> Iterator[None]:
        self._launches += started
        self._launching = True
        yield
        self._launching = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._launching or (func.is_view and _shares_memory(result, args[0])):
            return result
        if (name := str(func)) in (*_ALLOCATIONS, _ZEROS):
            self._temporaries.append(_Temporary(result.data_ptr(), result.nbytes, name == _ZEROS, len(self._launches)))
        else:
            self._computed_in_torch = True
        return result

    def recording(
        self, gradients: Sequence[Tensor], kept: Sequence[Tensor], flags: Sequence[Tensor]
    ) -> Recording | None:
        """None if the code cannot be repeated. `kept` stay at their addresses; `flags` are returned as one tensor."""
        addresses = [address for tensor in (*gradients, *kept) if (address := tensor.data_ptr())]
        zeroed = [temporary for temporary in self._temporaries if temporary.zeroed]
        if (
            self._computed_in_torch
            or not flags
            or len(set(addresses)) < len(addresses)
            or [temporary.address for temporary in zeroed] != [tensor.data_ptr() for tensor in flags]
        ):
            return None
        for temporary, offset in zip(zeroed, itertools.accumulate((t.size for t in zeroed), initial=0), strict=False):
            temporary.owner, temporary.offset = _FLAGS, offset

        table, spans = launches.joined(self._launches)
        words = np.frombuffer(table, np.int64).copy()
        records = list(_records(self._launches, spans))
        known: dict[int, int | None] = dict.fromkeys([0, *addresses])
        known |= {address: index for index, grad in enumerate(gradients) if (address := grad.data_ptr())}
        targets = self._targets(words.tolist(), records, known)
        if targets is None:
            return None
        workspace_bytes = _share_workspace([each for each in self._temporaries if not each.zeroed])
        moving = [
            (word, target, 0)
            if isinstance(target, int)
            else (word, target.owner, target.offset + words[word] - target.address)
            for word, target in targets
        ]
        indices: dict[int, int] = {}
        numbers = [
            (start + word, indices.setdefault(position, len(indices)), number)
            for launch, start in records
            for word, number, position_word in self._launches[launch].format.number_words
            if (position := int(words[start + position_word])) != NO_PARAMETER
        ]
        starts = [(launch.start, span) for launch, span in zip(self._launches, spans, strict=True)]
        tables = _columns(moving), _columns(numbers)
        return Recording(flags[0].device, list(indices), words, starts, *tables, workspace_bytes, sum(map(len, flags)))

    def _targets(
        self, words: list[int], records: list[tuple[int, int]], known: Mapping[int, int | None]
    ) -> list[tuple[int, int | _Temporary]] | None:
        """Each word that points to a gradient or into a temporary, with that. None if one points to a stranger."""
        targets: list[tuple[int, int | _Temporary]] = []
        for launch, start in records:
            for word in (start + word for word in self._launches[launch].format.address_words):
                if words[word] not in known:
                    if (temporary := self._temporary_at(words[word], launch)) is None:
                        return None
                    temporary.last_launch = launch
                    targets.append((word, temporary))
                elif (gradient := known[words[word]]) is not None:
                    targets.append((word, gradient))
        return targets

    def _temporary_at(self, address: int, launch: int) -> _Temporary | None:
        """Memory that was freed is given out again, so the latest allocation before the launch is its owner."""
        for temporary in reversed(self._temporaries):
            if temporary.first_launch <= launch and 0 <= address - temporary.address < temporary.size:
                return temporary
        return None


def _shares_memory(result: Tensor | Sequence[Tensor], source: Tensor) -> bool:
    """In inference mode `contiguous`, `to` and `reshape` arrive whole, and are marked as views even when they copy."""
    outputs = [result] if isinstance(result, Tensor) else result
    return all(torch._C._is_alias_of(output, source) for output in outputs)  # type: ignore[attr-defined]


def _records(started: Sequence[Launch], spans: Sequence[slice]) -> Iterator[tuple[int, int]]:
    """For each record, the number of its launch and the index of its first word."""
    for number, (launch, span) in enumerate(zip(started, spans, strict=True)):
        starts = range((span.start + len(launch.header)) // 8, span.stop // 8, len(launch.format))
        yield from ((number, start) for start, _ in zip(starts, launch.records, strict=True))


def _share_workspace(temporaries: Sequence[_Temporary]) -> int:
    """Give each the lowest offset that is free while it is in use. Returns the bytes that they take in all."""
    in_use: list[_Temporary] = []
    total = 0
    for temporary in (each for each in temporaries if each.last_launch >= 0):
        in_use = [other for other in in_use if other.last_launch >= temporary.first_launch]
        for other in sorted(in_use, key=lambda other: other.offset):
            if temporary.offset + temporary.size > other.offset:
                temporary.offset = -(-(other.offset + other.size) // 256) * 256
        in_use.append(temporary)
        total = max(total, temporary.offset + temporary.size)
    return total


def _columns(rows: Sequence[tuple[int, int, int]]) -> np.ndarray:
    return np.array(rows, np.int64).reshape(-1, 3).T.copy()
