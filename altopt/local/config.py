"""Reading a config mapping, whose numbers may be strings, as YAML leaves `1e-4`."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from altopt.kernels.backends import BACKENDS
from altopt.optim.options import check_choice, check_flag, check_integer, check_number, misspelt_keys

Parser = Callable[[str, Any], Any]


class Key(NamedTuple):
    default: Any
    parse: Parser
    """Given the key's name and the user's value; returns the value to use, or raises `ValueError`."""


def number(name: str, value: Any) -> float:
    value = _from_text(value)
    check_number(name, value)
    return float(value)


def positive(name: str, value: Any) -> float:
    if (parsed := number(name, value)) == 0:
        raise ValueError(f"{name} must be above 0, not {value!r}")
    return parsed


def count(name: str, value: Any) -> int:
    value = _from_text(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    check_integer(name, value, 0)
    return int(value)


def flag(name: str, value: Any) -> bool:
    check_flag(name, value)
    return bool(value)


def one_of(*choices: str) -> Parser:
    def parse(name: str, value: Any) -> str:
        check_choice(name, value, choices)
        return value

    return parse


def either(special: str | None, otherwise: Parser) -> Parser:
    def parse(name: str, value: Any) -> Any:
        return special if value == special else otherwise(f"{name}, unless it is {special!r},", value)

    return parse


def _from_text(value: Any) -> Any:
    """Text that is no number is left for the caller's check to refuse."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return float(value)
    return value


_SHARED_KEYS = {
    "optimizer": Key("adamw", one_of("adamw", "adamw_8bit")),
    "backend": Key("auto", one_of("auto", *BACKENDS)),
    "weight_decay": Key(0.01, number),
    "max_grad_norm": Key(1.0, either(None, positive)),
    "seed": Key(0, count),
}


def parse_config(config: Mapping[str, Any] | None, own_keys: Mapping[str, Key]) -> dict[str, Any]:
    """A checked value for each of a method's own keys and the shared ones."""
    keys = {**own_keys, **_SHARED_KEYS}
    config = {} if config is None else config
    if not isinstance(config, Mapping):
        raise TypeError(f"the config must be a mapping, not {type(config).__name__}")
    for name in config:
        if name not in keys:
            meant = misspelt_keys([name], keys).get(name)
            hint = f"did you mean {meant!r}?" if meant else f"the keys are {', '.join(keys)}"
            raise ValueError(f"unknown config key {name!r}; {hint}")
    return {name: key.parse(name, config[name]) if name in config else key.default for name, key in keys.items()}
