"""Checks of the values in a parameter group; each error names the option."""

import difflib
import math
import numbers
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from torch import Tensor

Check = Callable[[str, Any], None]
"""A check takes an option's name and value, and raises `ValueError` if the value will not do."""
NOT_OFFERED = ("amsgrad", "capturable", "differentiable")
TORCH_KEYWORDS = ("maximize", "foreach", "fused", *NOT_OFFERED)
_SYNONYMS = {
    "learning_rate": "lr",
    "wd": "weight_decay",
    "epsilon": "eps",
    "mu": "momentum",
    "optim_bits": "state_bits",
}
"""What other packages call the same options."""


def options_from_torch(optimizer: str, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The group options among torch's keywords. `foreach` and `fused` are hints: every step is both."""
    for key, value in keywords.items():
        if key not in TORCH_KEYWORDS:
            raise TypeError(f"{optimizer}() got an unexpected keyword argument {key!r}")
        if key in NOT_OFFERED:
            check_unset(key, value)
    return {"maximize": keywords.get("maximize", False)}


def check_unset(name: str, value: Any) -> None:
    if value:
        raise ValueError(f"{name}={value!r} is not offered")


def check_finite(name: str, value: Any) -> None:
    check_number(name, value, -sys.float_info.max)


def check_number(name: str, value: Any, low: float = 0.0, below: float = math.inf) -> None:
    if type(value) is float and low <= value < below:  # Groups are checked at every step, and the test below is slow.
        return
    is_number = isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1)
    if not is_number or isinstance(value, bool) or not low <= value < below:
        bounds = f", at least {low:g}" * (low >= 0) + f" and below {below:g}" * (below < math.inf)
        raise ValueError(f"{name} must be a finite number{bounds}, not {value!r}")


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


def check_betas(name: str, betas: Any) -> None:
    if not isinstance(betas, Collection) or isinstance(betas, str) or len(betas) != 2:
        raise ValueError(f"{name} must be two numbers, not {betas!r}")
    for index, beta in enumerate(betas):
        check_number(f"{name}[{index}]", beta, below=1.0)


def misspelt_keys(keys: Iterable[Any], known: Collection[str]) -> dict[str, str]:
    """The keys that are close to a known one, with that one. Others are the user's own, as torch allows."""
    found = {}
    for key in (key for key in keys if isinstance(key, str) and key not in known):
        for match in difflib.get_close_matches(_SYNONYMS.get(key, key.lower()), known, n=1, cutoff=0.8):
            if not set(match.split("_")) < set(key.split("_")):  # Another word makes another key, as in max_momentum.
                found[key] = match
    return found
