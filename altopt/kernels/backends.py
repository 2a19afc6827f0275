"""The choice of backend, made at each call from the tensors' device."""

import functools
import importlib
import importlib.util
import logging
import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from altopt._warnings import warn
from altopt.kernels.native import libraries
from altopt.kernels.native.libraries import BackendUnavailableError, Library

_log = logging.getLogger(__name__)

BACKENDS = ("triton", "cuda", "cpp", "reference")
_COMPILED_FASTEST_FIRST = {"cuda": ("triton", "cuda"), "cpu": ("cpp",)}
_OLDEST_GPU = {"triton": (8, 0), "cuda": (7, 5)}
"""Triton's products need bf16 and TF32 tensor cores; CMakeLists.txt builds the CUDA module from sm_75."""


@dataclass(frozen=True)
class Backend:
    """A way to run operations on one kind of device."""

    name: str
    library: Library | None = None
    _found: dict[tuple[str, str], Any] = field(default_factory=dict, compare=False, repr=False)

    def implementation(self, family: str, name: str) -> tuple["Backend", Callable[..., Any]]:
        """The function for an operation, and its backend: this one or, if that lacks it, the next that can run."""
        if (family, name) not in self._found:
            function = self._own(family, name)
            self._found[family, name] = (self, function) if function else self._next().implementation(family, name)
        return self._found[family, name]

    def _own(self, family: str, name: str) -> Callable[..., Any] | None:
        """This backend's own function for an operation, or None. A native function takes its library first."""
        path = f"altopt.kernels.{family}.{'native' if self.library else self.name}"
        if self.name == "reference":
            return getattr(importlib.import_module(path), name)
        function = getattr(importlib.import_module(path), name, None) if importlib.util.find_spec(path) else None
        if self.library and not function:
            operation = getattr(importlib.import_module(f"altopt.kernels.{family}.spec"), name)
            function = operation.launch if operation.record else None
        if not function:
            _log.info("the %s backend has no %s, and takes the next one's", self.name, name)
            return None
        return functools.partial(function, self.library) if self.library else function

    def _next(self) -> "Backend":
        try:
            return Backend("cuda", libraries.cuda_library()) if self.name == "triton" else Backend("reference")
        except BackendUnavailableError:
            return Backend("reference")


def check_backend_name(name: str) -> None:
    if name != "auto" and name not in BACKENDS:
        raise ValueError(f"backend must be 'auto' or one of {', '.join(map(repr, BACKENDS))}, not {name!r}")


@functools.cache
def select_backend(name: str, device: torch.device) -> Backend:
    """The named backend, or for "auto" the fastest that can run. Raises `BackendUnavailableError` with the reason."""
    check_backend_name(name)
    if name != "auto":
        try:
            return _load(name, device)
        except BackendUnavailableError as reason:
            raise BackendUnavailableError(f"backend {name!r} cannot run: {reason}") from reason
    reasons = []
    for candidate in _COMPILED_FASTEST_FIRST.get(device.type, ()):
        try:
            return _load(candidate, device)
        except BackendUnavailableError as reason:
            reasons.append(f"{candidate}: {reason}")
    why = "; ".join(reasons) or f"it has no kernels for {device.type} devices"
    warn(f"altopt is on its slow path, the 'reference' backend ({why})")
    return Backend("reference")


def backend_on(name: str, device: torch.device) -> Backend:
    """An optimizer's backend may be for another device than a weight is on, as under FSDP2's offload."""
    fits = name == "reference" or (name == "cpp") == (device.type == "cpu")
    return select_backend(name if fits else "auto", device)


def _load(name: str, device: torch.device) -> Backend:
    if name == "reference":
        return Backend(name)
    if name == "triton":
        _require_triton(device)
        return Backend(name)
    library = libraries.cpu_library() if name == "cpp" else libraries.cuda_library()
    _require_device(name, library.device_type, device)
    return Backend(name, library)


def _require_triton(device: torch.device) -> None:
    if importlib.util.find_spec("triton") is None:
        raise BackendUnavailableError("triton is not installed")
    if not (device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"):
        _require_device("triton", "cuda", device)
        require_driver()


def _require_device(name: str, needed: str, device: torch.device) -> None:
    if device.type != needed:
        raise BackendUnavailableError(f"it needs {needed} tensors, and these are on {device}")
    # ROCm's devices are "cuda" too, and their capabilities count AMD's generations.
    if needed == "cuda" and (torch.version.hip or torch.cuda.get_device_capability(device) < _OLDEST_GPU[name]):
        major, minor = _OLDEST_GPU[name]
        raise BackendUnavailableError(f"it needs an NVIDIA GPU of compute capability {major}.{minor} or later")


def require_driver() -> None:
    """Being installed is not enough for Triton to launch kernels, since it builds its launcher with a C compiler."""
    try:
        import triton

        triton.runtime.driver.active.get_current_target()
    # Triton asserts when it finds no libcuda.
    except (ImportError, RuntimeError, OSError, AssertionError, subprocess.CalledProcessError) as error:
        raise BackendUnavailableError(f"triton cannot launch kernels: {error}") from error
