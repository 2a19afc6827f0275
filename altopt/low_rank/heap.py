"""Giving the C library's free memory back to the system."""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def trim_heap() -> None:
    """glibc cannot reuse most of a forward pass's temporaries, yet keeps them: half of a small model's weights or more.

    Without whole gradients the logits set a job's peak, so this is called just before them.
    """
    if _GLIBC:
        _GLIBC.malloc_trim(0)
