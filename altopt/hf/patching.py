"""Replacing an attribute for a while."""

import contextlib
from collections.abc import Iterator
from typing import Any

_UNSET: Any = object()


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = vars(owner).get(name, _UNSET)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if original is _UNSET else setattr(owner, name, original)
