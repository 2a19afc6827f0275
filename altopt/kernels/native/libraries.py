"""Finding the compiled modules, and calling into them."""

import importlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

import torch

from altopt.kernels.records import Record, Table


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

    def start(self, kernel: str, table: Table, span: slice, count: int) -> None:
        """Run an `ALTOPT_OPERATION` on `count` records."""
        self._run(kernel, table.host[span], count, table.on_device.data_ptr() + span.start, table.device)

    def run_by_value(self, kernel: str, record: Record, values: Sequence[float], device: torch.device) -> None:
        """Run one record of real addresses at once. A CUDA kernel takes it as an argument, so nothing is uploaded."""
        if self.device_type == "cpu":
            self.module.run(kernel, record.pack(*values), 1, 0, torch.get_num_threads(), 0, 0)
        else:
            with torch.cuda.device(device):
                self._run(kernel, record.pack(*values), 1, 0, device)

    def _run(self, kernel: str, records: bytes, count: int, on_device: int, device: torch.device) -> None:
        if device.type == "cpu":
            self.module.run(kernel, records, count, 0, torch.get_num_threads(), 0, 0)
        else:
            self.module.run(kernel, records, count, on_device, 1, device.index, torch.cuda.current_stream().cuda_stream)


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
