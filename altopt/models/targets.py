"""Which layers `target_modules` means, for every method."""

import re
from collections.abc import Callable, Iterable

from altopt._warnings import warn
from altopt.models.roles import Matrix, body_of

Targets = str | Iterable[str]
_ALL_LINEAR = ("all-linear", "all_linear", "all")


def listed(targets: Targets) -> list[str]:
    """Command lines and YAML files give several names as one string, with commas."""
    entries = [targets] if isinstance(targets, str) else list(targets)
    if strays := [entry for entry in entries if not isinstance(entry, str)]:
        raise TypeError(f"target_modules holds names and regular expressions, not {strays[0]!r}")
    split = (entry.split(",") if re.fullmatch(r"[\w\s.,-]*", entry) else [entry] for entry in entries)
    return [part.strip() for parts in split for part in parts if part.strip()]


def means_all_linear(target: str) -> bool:
    return target.lower() in _ALL_LINEAR


def targeted(
    layers: list[Matrix], targets: Targets, purpose: str, usable: Callable[[list[Matrix], str], list[Matrix]]
) -> list[Matrix]:
    """The layers that the targets mean, in the model's order. A target that matches nothing is refused.

    `usable` is given each target's matches. It keeps those that suit the method, or raises the reason why none do.
    """
    is_list, entries = not isinstance(targets, str), listed(targets)
    found = {each: body_of(layers) if means_all_linear(each) else _matching(layers, each, is_list) for each in entries}
    if (idle := [target for target, matched in found.items() if not matched]) or not found:
        shown = ", ".join([layer.name for layer in body_of(layers) or layers][:6]) or "none"
        raise ValueError(
            f"nothing to {purpose} for target_modules {idle}: every entry must match a matrix of the model, "
            f"whose first are: {shown}"
        )
    chosen = {layer.name for target, matched in found.items() for layer in usable(matched, target)}
    taken = {layer.name for matched in found.values() for layer in matched}
    for target in (target for target in found if not means_all_linear(target)):
        if passed_over := [layer for layer in _with_the_words(layers, target) if layer.name not in taken]:
            warn(
                f"target_modules entry {target!r} is the whole name of some layers, so it leaves out "
                f"{passed_over[0].names[0]!r} and its like. Name those too, or write {f'.*[.]{target}'!r}"
            )
    return [layer for layer in layers if layer.name in chosen]


def _matching(layers: list[Matrix], target: str, is_list: bool) -> list[Matrix]:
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
    # As in PEFT, a layer's whole name takes no longer name: "dense" does not mean "dense_4h".
    if not any(f".{layer.names[0]}".endswith(f".{target}") for layer in layers):
        found += _with_the_words(layers, target)
        found += [layer for layer in layers if any(name.endswith(f"_{target}") for name in layer.names[:2])]
    return found or [layer for layer in layers if is_list and layer.is_product and target in layer.names[0]]


def _with_the_words(layers: list[Matrix], target: str) -> list[Matrix]:
    """The word "mlp" is in "mlp1" and "mlp_gen", and "layers.1" is not in "layers.10"."""
    words = re.compile(rf"(?<![a-zA-Z\d]){re.escape(target)}(?![a-z]|(?<=\d)\d)")
    return [layer for layer in layers if layer.is_product and words.search(layer.names[0])]
