"""The precision of torch's own arithmetic: what a device offers, and what the caller has switched on for the model."""

import contextlib
import threading
from collections.abc import Iterator

import torch

from altopt import _compat

_lock, _undo = threading.RLock(), contextlib.ExitStack()
_holders: list[torch.device] = []


def widest_float(device: torch.device) -> torch.dtype:
    """Return fp64, or fp32 on a device that has no fp64, such as Apple's and some of Intel's."""
    if device.type != "cuda":
        try:
            torch.ones((), dtype=torch.float64, device=device)
        except torch.OutOfMemoryError:
            raise
        except (TypeError, RuntimeError):
            return torch.float32
    return torch.float64


def has_bf16_products(device: torch.device) -> bool:
    """Whether the device has instructions for bf16 products, without which they are far slower than fp32 ones."""
    if device.type == "cuda":
        return bool(torch.version.hip) or torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and _compat.cpu_has_bf16_products()


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Suspend autocast, and the TF32 or bf16 products that the caller has allowed through either of torch's APIs.

    Autocast is a setting of the thread, but the products' precision is one of the process, and autograd has a thread
    for each device. So the first thread that needs to changes it, and the last one to leave puts it back.
    """
    backend = "cuda" if device.type == "cuda" else "mkldnn"
    try:
        with _lock:
            _holders.append(device)
            if _compat.get_fp32_precision(backend, "matmul") not in ("ieee", "none"):
                _switch_to_ieee()
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        with _lock:
            _holders.pop()
            if not _holders:
                _undo.close()


def _switch_to_ieee() -> None:
    """The older API sets its own flag and the newer one's values together, and torch raises if those disagree."""
    for backend in ("cuda", "mkldnn"):
        _undo.callback(_compat.set_fp32_precision, backend, "matmul", _own_precision(backend))
    _compat.set_fp32_precision("mkldnn", "matmul", "ieee")
    try:
        older = torch.get_float32_matmul_precision()
    except RuntimeError:  # It now raises only if the newer API has allowed TF32, and the older one has not.
        older = "highest"
    _undo.callback(torch.set_float32_matmul_precision, older)
    torch.set_float32_matmul_precision("highest")


def _own_precision(backend: str) -> str:
    """What is set for this backend's products themselves. torch answers with what they inherit, if that is "none"."""
    with contextlib.ExitStack() as undo:
        for parent in (("generic", "all"), (backend, "all")):
            undo.callback(_compat.set_fp32_precision, *parent, _compat.get_fp32_precision(*parent))
            _compat.set_fp32_precision(*parent, "none")
        return _compat.get_fp32_precision(backend, "matmul")
