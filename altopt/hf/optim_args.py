"""Turning a front end's own settings into the Trainer's `optim_args`."""

from collections.abc import Mapping
from typing import Any

from altopt.recipes import parsed


def as_text(options: Mapping[str, Any]) -> str:
    return ",".join(f"{key}={value}" for key, value in options.items())


def with_options(optim_args: str | None, written: Mapping[str, Any], defaults: Mapping[str, Any]) -> str:
    """A default gives way to what the user wrote in either place. What is written in both is an error."""
    text = ",".join(filter(None, (optim_args, as_text(written))))
    taken = parsed(text)
    return ",".join(filter(None, (text, as_text({key: defaults[key] for key in defaults if key not in taken}))))
