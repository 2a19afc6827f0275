"""Keeping Ctrl-C, and handlers that save a checkpoint, out of the middle of a step."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

from altopt._compat import get_signal_handler, set_signal_handler

_NAMES = ("SIGINT", "SIGTERM", "SIGALRM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_SIGNALS = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Python's handlers of these signals run when the block ends. They only ever run in the main thread."""
    numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else []
    handlers = {number: handler for number in numbers if callable(handler := get_signal_handler(number))}
    arrived: dict[int, Any] = {}
    try:
        for number in handlers:
            set_signal_handler(number, arrived.setdefault)
        yield
    finally:
        for number, handler in handlers.items():
            set_signal_handler(number, handler)
        for number, frame in arrived.items():
            handlers[number](number, frame)
