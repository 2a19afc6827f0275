"""The one way from a table of records to a running kernel, for every compiled backend."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from altopt.kernels.jobs.records import RecordFormat


class Table:
    """The words of one or more launches."""

    def __init__(self, host: bytes, device: torch.device) -> None:
        self.host, self.device = host, device

    @functools.cached_property
    def on_device(self) -> Tensor:
        """As int64, sent without waiting for the device."""
        words = torch.frombuffer(bytearray(self.host), dtype=torch.int64)
        return words if self.device.type == "cpu" else words.pin_memory().to(self.device, non_blocking=True)


Start = Callable[[Table, slice], None]
"""Starts a kernel on some bytes of a table. It holds no tensor: whatever the kernel touches is in the records."""


class Launch(NamedTuple):
    start: Start
    format: RecordFormat
    records: Sequence[bytes]
    header: bytes = b""
    """Goes before the records, and holds neither addresses nor `StepNumbers`."""


listener: ContextVar[Callable[[Sequence[Launch]], contextlib.AbstractContextManager[None]] | None] = ContextVar(
    "listener", default=None
)
"""Is given the launches of each `run`, and encloses them."""


def run(launches: Sequence[Launch], device: torch.device) -> None:
    """In order, from one upload. The caller has checked every tensor that the records point to."""
    listen = listener.get()
    words, spans = joined(launches)
    with listen(launches) if listen else contextlib.nullcontext():
        start_all(Table(words, device), zip((launch.start for launch in launches), spans, strict=True))


def joined(launches: Sequence[Launch]) -> tuple[bytes, list[slice]]:
    """All their words, and the bytes of each launch among those."""
    words, spans = bytearray(), []
    for launch in launches:
        begin = len(words)
        words += launch.header + b"".join(launch.records)
        spans.append(slice(begin, len(words)))
        words += bytes(len(words) % 16)  # Triton would compile again for a table that is aligned otherwise.
    return bytes(words), spans


def start_all(table: Table, starts: Iterable[tuple[Start, slice]]) -> None:
    with torch.cuda.device(table.device) if table.device.type == "cuda" else contextlib.nullcontext():
        for start, span in starts:
            start(table, span)
