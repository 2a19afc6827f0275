"""How a job reaches a kernel: as a record of 8-byte fields, in a table that C++, CUDA and Triton all read."""

import itertools
import struct
from collections.abc import Callable, Sequence

import torch


class Record:
    """A struct, declared much as in C: "pointer grad m v; int size; double eps". A test holds csrc/ to these."""

    def __init__(self, name: str, declaration: str) -> None:
        self.name = name
        self.fields = [(kind, field) for kind, *fields in map(str.split, declaration.split(";")) for field in fields]
        self.pointers = [at for at, (kind, _) in enumerate(self.fields) if kind == "pointer"]
        codes = {"pointer": "q", "int": "q", "double": "d"}
        self.pack = struct.Struct("=" + "".join(codes[kind] for kind, _ in self.fields)).pack

    def __len__(self) -> int:
        return len(self.fields)

    def member(self, name: str) -> str:
        """The declaration of this record as a member of another."""
        return "; ".join(f"{kind} {name}.{field}" for kind, field in self.fields)

    def header(self, programs: Sequence[int]) -> list[int]:
        """What Triton reads before the records: their number, their length, and the first program of each."""
        return [len(programs), len(self), *itertools.accumulate(programs[:-1], initial=0)] if programs else []

    def index(self, name: str) -> int:
        return [field for _, field in self.fields].index(name)


class Table:
    """The records of one or more launches. The copy for a GPU is sent without waiting for it."""

    def __init__(self, host: bytes, device: torch.device) -> None:
        self.host, self.device = host, device
        if host:
            fields = torch.frombuffer(bytearray(host), dtype=torch.int64)
            self.on_device = fields if device.type == "cpu" else fields.pin_memory().to(device, non_blocking=True)


Start = Callable[[Table, slice, int], None]
"""It starts a kernel on some bytes of a table, for so many records or programs. Those name all that it touches."""
