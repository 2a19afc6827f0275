"""The methods' settings. Numbers may come as strings, as YAML leaves `1e-4`."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from altopt.kernels.backends import BACKENDS
from altopt.optim.options import check_choice, check_flag, check_integer, check_number, misspelt_keys

Parser = Callable[[str, Any], Any]
"""Given a setting's name and the user's value; returns the value to use, or raises `ValueError`."""


def number(name: str, value: Any) -> float:
    value = _from_text(value)
    check_number(name, value)
    return float(value)


def positive(name: str, value: Any) -> float:
    if (parsed := number(name, value)) == 0:
        raise ValueError(f"{name} must be above 0, not {value!r}")
    return parsed


def count(name: str, value: Any, least: int = 0) -> int:
    value = _from_text(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    check_integer(name, value, least)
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


def _setting(default: Any, parse: Parser) -> Any:
    return dataclasses.field(default=default, metadata={"parse": parse})


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Config(Mapping[str, Any]):
    """The settings that both methods have. It can be read as a mapping too."""

    blocks_per_stage: int = _setting(1, lambda name, value: count(name, value, least=1))
    optimizer: str = _setting("adamw", one_of("adamw", "adamw_8bit"))
    backend: str = _setting("auto", one_of("auto", *BACKENDS))
    weight_decay: float = _setting(0.01, number)
    max_grad_norm: float | None = _setting(1.0, either(None, positive))
    seed: int = _setting(0, count)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, field.metadata["parse"](field.name, self[field.name]))

    @classmethod
    def _of(cls, config: Mapping[str, Any] | None) -> Self:
        config, keys = {} if config is None else config, [field.name for field in dataclasses.fields(cls)]
        if not isinstance(config, Mapping):
            raise TypeError(f"the config must be a mapping or a {cls.__name__}, not {type(config).__name__}")
        for name in config:
            if name not in keys:
                meant = misspelt_keys([name], keys).get(name)
                hint = f"did you mean {meant!r}?" if meant else f"the keys are {', '.join(keys)}"
                raise ValueError(f"unknown config key {name!r}; {hint}")
        return cls(**config)

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __or__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**self, **other}

    def __ror__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**other, **self}

    def copy(self) -> dict[str, Any]:
        return dict(self)

    def __len__(self) -> int:
        return len(vars(self))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ForwardForwardConfig(Config):
    """docs/local.md explains each. `head_learning_rate` is by default `learning_rate`."""

    threshold: float | str = _setting(2.0, either("auto", positive))
    learning_rate: float = _setting(1e-4, number)
    head_learning_rate: float | None = _setting(None, either(None, number))
    centered: bool = _setting(False, flag)
    predict_by: str = _setting("goodness", one_of("goodness", "head"))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class SyntheticGradientsConfig(Config):
    """docs/local.md explains each. The default `prediction_rate_scale` depends on the synthesizer and the task."""

    main_learning_rate: float = _setting(1e-5, number)
    synth_learning_rate: float = _setting(1e-4, number)
    synthesizer: str = _setting("mlp", one_of("mlp", "label", "head"))
    warmup_steps: int = _setting(0, count)
    prediction_rate_scale: float | None = _setting(None, either(None, number))
