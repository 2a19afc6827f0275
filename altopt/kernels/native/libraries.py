"""Finding the compiled modules, and calling into them."""

import functools
import importlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

import torch

from altopt.kernels import launches
from altopt.kernels.jobs.records import RecordFormat

_RECORDS_BY_VALUE = ("row_norms", "draw", "gather_rows", "move_slab")
"""Their CUDA kernels take a record as an argument, so there is no table to upload."""


class BackendUnavailableError(RuntimeError):
    """A backend cannot run here; the message says why."""


@dataclass(frozen=True)
class Library:
    """A compiled module, and the kind of device whose memory it reads."""

    module: ModuleType
    device_type: str
    variant: str

    @property
    def has_cuda_kernels(self) -> bool:
        return self.variant in ("cuda", "emulated")

    def run(self, operation: str, record_format: RecordFormat, records: Sequence[bytes], device: torch.device) -> None:
        """Run an `ALTOPT_OPERATION`."""
        if records:
            start = functools.partial(self._start, operation, len(records))
            launches.run([launches.Launch(start, record_format, records)], device)

    def _start(self, operation: str, count: int, table: launches.Table, span: slice) -> None:
        if table.device.type == "cpu":
            self.module.run(operation, table.host[span], count, 0, torch.get_num_threads(), 0, 0)
        else:
            on_device = 0 if operation in _RECORDS_BY_VALUE else table.on_device.data_ptr() + span.start
            stream = torch.cuda.current_stream().cuda_stream
            self.module.run(operation, table.host[span], count, on_device, 1, table.device.index, stream)


def instruction_sets() -> list[str]:
    """The builds of the CPU kernels that this processor can run, fastest first."""
    return list(_import("_cpu_portable", "a C++ compiler").instruction_sets())


def cpu_library() -> Library:
    """The fastest CPU build, or the one that `ALTOPT_CPU_ISA` names."""
    usable = instruction_sets()
    chosen = os.environ.get("ALTOPT_CPU_ISA") or usable[0]
    if chosen not in usable:
        raise ValueError(f"ALTOPT_CPU_ISA is {chosen!r}, but this processor runs {', '.join(usable)}")
    return Library(_import(f"_cpu_{chosen}", "a C++ compiler"), "cpu", chosen)


def cuda_library() -> Library:
    module = _import("_cuda", "nvcc")
    if not torch.cuda.is_available():
        raise BackendUnavailableError("torch sees no GPU")
    return Library(module, "cuda", "cuda")


def _import(name: str, tool: str) -> ModuleType:
    try:
        return importlib.import_module(f"altopt.kernels.native.{name}")
    except ModuleNotFoundError as error:
        raise BackendUnavailableError(f"altopt was built without {tool}; install one, then reinstall altopt") from error
    except ImportError as error:
        raise BackendUnavailableError(f"the compiled module does not load: {error}") from error
