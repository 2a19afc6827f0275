"""The ways a backend can run here: each CPU build, and the GPU backends on a GPU, real or fake, or on the CPU."""

import importlib
from typing import NamedTuple

import pytest
import torch

from altopt.kernels.backends import select_backend
from altopt.kernels.native import libraries
from tests import fake_gpu

HAS_GPU = torch.cuda.is_available()
HAS_REAL_GPU = HAS_GPU and not fake_gpu.is_active()
NAMES = ("reference", "cpp-avx512", "cpp-avx2", "cpp-portable", "triton", "cuda")


class Variant(NamedTuple):
    name: str
    """What to pass as `backend=`."""
    device: torch.device

    @property
    def backend(self):
        return select_backend(self.name, self.device)


def _params(names):
    gpu_backend = pytest.mark.gpu(backend=True)
    return [pytest.param(name, marks=[gpu_backend] if name in ("triton", "cuda") else []) for name in names]


def on(*names):
    """Run a test's `variant` fixture on these alone; "cpp" is the fastest CPU build."""
    return pytest.mark.parametrize("variant", _params(names), indirect=True)


VARIANTS = _params(NAMES)
compiled = on(*NAMES[1:])
each_backend = on("reference", "cpp", "triton", "cuda")


def activate(label, monkeypatch):
    name, _, isa = label.partition("-")
    if isa:
        if isa not in libraries.instruction_sets():
            pytest.skip(f"this processor has no {isa}")
        monkeypatch.setenv("ALTOPT_CPU_ISA", isa)
    if name == "cuda" and not HAS_GPU:
        emulated = importlib.import_module("altopt.kernels.native._cuda_emulated")
        monkeypatch.setattr(libraries, "cuda_library", lambda: libraries.Library(emulated, "cpu", "emulated"))
    select_backend.cache_clear()
    yield Variant(name, torch.device("cuda:0" if HAS_GPU and name in ("triton", "cuda") else "cpu"))
    select_backend.cache_clear()
