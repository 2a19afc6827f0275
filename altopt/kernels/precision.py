"""The precision of torch's own arithmetic: what a device offers, and what the caller has switched on for the model."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from altopt import _compat


def widest_float(device: torch.device) -> torch.dtype:
    """fp64, or fp32 on a device that has none, such as Apple's and some of Intel's."""
    if device.type != "cuda":
        try:
            torch.ones((), dtype=torch.float64, device=device)
        except torch.OutOfMemoryError:
            raise
        except (TypeError, RuntimeError):
            return torch.float32
    return torch.float64


def has_bf16_products(device: torch.device) -> bool:
    """Without instructions for them, they are far slower than fp32 ones."""
    if device.type == "cuda":
        return bool(torch.version.hip) or torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and _compat.cpu_has_bf16_products()


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Suspend autocast, and the TF32 or bf16 products that `torch.set_float32_matmul_precision` allows."""
    backends: Any = torch.backends
    matmul = backends.cuda.matmul if device.type == "cuda" else backends.mkldnn.matmul
    allowed = matmul.fp32_precision
    reduced = allowed not in ("ieee", "none")
    with torch.autocast(device.type, enabled=False):
        try:
            if reduced:
                matmul.fp32_precision = "ieee"
            yield
        finally:
            if reduced:
                matmul.fp32_precision = allowed
