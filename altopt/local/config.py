"""The methods' settings. Numbers may come as strings, as YAML leaves `1e-4`."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

from altopt.kernels.backends import BACKENDS
from altopt.optim.options import check_choice, check_integer, check_number, misspelt_keys


def _number(name: str, value: Any) -> float:
    check_number(name, value := _from_text(value))
    return float(value)


def _positive(name: str, value: Any) -> float:
    if (parsed := _number(name, value)) == 0:
        raise ValueError(f"{name} must be above 0, not {value!r}")
    return parsed


def _count(name: str, value: Any, least: int = 0) -> int:
    if isinstance(value := _from_text(value), float) and value.is_integer():
        value = int(value)
    check_integer(name, value, least)
    return int(value)


def _from_text(value: Any) -> Any:
    """Text that is no number is left for the caller's check to refuse."""
    with contextlib.suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value


def _setting(default: Any, parse: Callable[[str, Any], Any] | None, *literals: Any) -> Any:
    """A field whose value is one of `literals`, or else what `parse` makes of the field's name and that value."""
    return dataclasses.field(default=default, metadata={"parse": parse, "literals": literals})


def _chosen(parse: Callable[[str, Any], Any] | None, *literals: Any) -> Any:
    """A field that the method chooses from the model, unless it is given."""
    return _setting(None, parse, *literals, None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The settings that both methods have."""

    blocks_per_stage: int | None = _chosen(lambda name, value: _count(name, value, least=1))
    optimizer: str = _setting("adamw", None, "adamw", "adamw_8bit")
    backend: str = _setting("auto", None, "auto", *BACKENDS)
    weight_decay: float = _setting(0.01, _number)
    max_grad_norm: float | None = _setting(1.0, _positive, None)
    seed: int = _setting(0, _count)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, parse, literals = getattr(self, field.name), field.metadata["parse"], field.metadata["literals"]
            if parse is None:
                check_choice(field.name, value, literals)
            elif value not in literals:
                others = [each for each in literals if each != field.default]
                name = f"{field.name}, unless it is {others[0]!r}," if others else field.name
                object.__setattr__(self, field.name, parse(name, value))

    def _filled(self, values: Mapping[str, Any]) -> Self:
        """A copy that has these values for the settings that were not given."""
        return dataclasses.replace(self, **{key: value for key, value in values.items() if getattr(self, key) is None})

    def _choices(self) -> dict[str, Any]:
        """The settings that a method may choose."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.default is None}

    @classmethod
    def _of(cls, config: Self | Mapping[str, Any] | None) -> Self:
        if config is None or isinstance(config, cls):
            return config or cls()
        if not isinstance(config, Mapping):
            raise TypeError(f"the config must be a mapping or a {cls.__name__}, not {type(config).__name__}")
        keys = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in config if name not in keys]:
            meant = misspelt_keys(unknown, keys).get(unknown[0])
            hint = f"did you mean {meant!r}?" if meant else f"the keys are {', '.join(keys)}"
            raise ValueError(f"unknown config key {unknown[0]!r}; {hint}")
        return cls(**config)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ForwardForwardConfig(Config):
    """docs/local.md explains each setting. One that is None is chosen from the model."""

    threshold: float | str | None = _chosen(_positive, "auto")
    learning_rate: float | None = _chosen(_number)
    head_learning_rate: float | None = _chosen(_number)
    centered: bool | None = _chosen(None, True, False)
    predict_by: str = _setting("goodness", None, "goodness", "head")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SyntheticGradientsConfig(Config):
    """docs/local.md explains each setting. One that is None is chosen from the model."""

    main_learning_rate: float | None = _chosen(_number)
    synth_learning_rate: float | None = _chosen(_number)
    synthesizer: str | None = _chosen(None, "mlp", "label", "head")
    warmup_steps: int = _setting(0, _count)
    prediction_rate_scale: float | None = _chosen(_number)
