"""Checks of the values in a parameter group; each error names the option."""

import difflib
import math
import numbers
from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor


def check_number(name: str, value: Any, low: float = 0.0, below: float = math.inf) -> None:
    if type(value) is float and low <= value < below:  # Groups are checked at every step, and the test below is slow.
        return
    is_number = isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1)
    if not is_number or isinstance(value, bool) or not low <= value < below:
        bound = "" if below == math.inf else f" and below {below:g}"
        raise ValueError(f"{name} must be a finite number, at least {low:g}{bound}, not {value!r}")


def check_integer(name: str, value: Any, low: int, high: float = math.inf) -> None:
    if type(value) is int and low <= value <= high:
        return
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or not low <= int(value) <= high:
        bound = "" if high == math.inf else f" and at most {high}"
        raise ValueError(f"{name} must be an integer, at least {low}{bound}, not {value!r}")


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_flag(name: str, value: Any) -> None:
    check_choice(name, value, (True, False))


def check_betas(betas: Any) -> None:
    if not isinstance(betas, Collection) or isinstance(betas, str) or len(betas) != 2:
        raise ValueError(f"betas must be two numbers, not {betas!r}")
    for index, beta in enumerate(betas):
        check_number(f"betas[{index}]", beta, below=1.0)


def misspelt_keys(keys: Iterable[Any], known: Collection[str]) -> dict[str, str]:
    """The keys that are close to a known one, with that one. Others are the user's own, as torch allows."""
    unknown = (key for key in keys if isinstance(key, str) and key not in known)
    return {key: match for key in unknown for match in difflib.get_close_matches(key, known, n=1, cutoff=0.8)}
