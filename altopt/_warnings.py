"""The one way altopt warns."""

import inspect
import warnings


class AltoptWarning(UserWarning):
    """The category of every warning from altopt."""


def warn(message: str) -> None:
    """Warn at the first caller outside altopt and torch, which is the user's own line."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("altopt", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, AltoptWarning, stacklevel=level)
