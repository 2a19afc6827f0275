"""Which layers `target_modules` means, for every method."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeVar

from altopt._warnings import warn

Targets = str | Iterable[str]
_ALL_LINEAR = ("all-linear", "all_linear", "all")


class Layer(Protocol):
    @property
    def names(self) -> Sequence[str]:
        """Its module's name, and then any other that it goes by."""

    @property
    def is_product(self) -> bool:
        """Whether it is taken with the block that it is in. An embedding, say, must be named itself."""


L = TypeVar("L", bound=Layer)


def listed(targets: Targets) -> list[str]:
    """Command lines and YAML files give several names as one string, with commas."""
    entries = [targets] if isinstance(targets, str) else list(targets)
    if strays := [entry for entry in entries if not isinstance(entry, str)]:
        raise TypeError(f"target_modules holds names and regular expressions, not {strays[0]!r}")
    parts = (
        part for entry in entries for part in (entry.split(",") if re.fullmatch(r"[\w\s.,-]*", entry) else [entry])
    )
    return [part.strip() for part in parts if part.strip()]


def means_all_linear(target: str) -> bool:
    return target.lower() in _ALL_LINEAR


def targeted(layers: Sequence[L], targets: Targets, all_linear: Callable[[], Iterable[L]]) -> list[L]:
    """In the order of `layers`. A target that matches nothing beside one that does is warned of."""
    is_list, found = not isinstance(targets, str), dict[str, set[int]]()
    for target in listed(targets):
        found[target] = set(map(id, all_linear() if means_all_linear(target) else _matching(layers, target, is_list)))
    chosen = {each for matched in found.values() for each in matched}
    if chosen and (idle := [target for target, matched in found.items() if not matched]):
        warn(f"target_modules {idle} match no layer that can be trained")
    for target in (target for target in found if not means_all_linear(target)):
        if passed_over := [layer for layer in _with_the_words(layers, target) if id(layer) not in chosen]:
            warn(
                f"target_modules entry {target!r} is the whole name of some layers, so it leaves out "
                f"{passed_over[0].names[0]!r} and its like. Name those too, or write {f'.*[.]{target}'!r}"
            )
    return [layer for layer in layers if id(layer) in chosen]


def _matching(layers: Sequence[L], target: str, is_list: bool) -> list[L]:
    """The Trainer takes any part of a name. Whole words go first here, or T5's "o" would take every "block"."""
    try:
        pattern = re.compile(target)
    except re.error as error:
        raise ValueError(f"target_modules entry {target!r} is not a name or a regular expression: {error}") from error

    def is_named(name: str) -> bool:
        return f".{name}".endswith(f".{target}") or bool(pattern.fullmatch(name))

    def is_in_a_named_block(name: str) -> bool:
        blocks = [name[: dot.start()] for dot in re.finditer(r"\.", name)]
        return any(is_named(block) or block.endswith(f"_{target}") for block in blocks)

    found = [
        layer
        for layer in layers
        if any(map(is_named, layer.names)) or (layer.is_product and is_in_a_named_block(layer.names[0]))
    ]
    if not any(f".{layer.names[0]}".endswith(f".{target}") for layer in layers):  # PEFT's "dense" is no "dense_4h".
        found += _with_the_words(layers, target)
        found += [layer for layer in layers if any(name.endswith(f"_{target}") for name in layer.names)]
    return found or [layer for layer in layers if is_list and layer.is_product and target in layer.names[0]]


def _with_the_words(layers: Sequence[L], target: str) -> list[L]:
    """The word "mlp" is in "mlp1" and "mlp_gen", and "layers.1" is not in "layers.10"."""
    words = re.compile(rf"(?<![a-zA-Z\d]){re.escape(target)}(?![a-z]|(?<=\d)\d)")
    return [layer for layer in layers if layer.is_product and words.search(layer.names[0])]
