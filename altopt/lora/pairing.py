"""Which of an optimizer's parameters are the two factors of an adapter."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from altopt.kernels.lora.spec import MAX_RANK, PairShape
from altopt.optim.slots import Location

Groups = Sequence[dict[str, Any]]

_FACTOR_NAME = re.compile(r"(.*lora_(?:embedding_)?)([AB])((?![a-z]).*)")
PACKED_NAME = re.compile(r"experts\.(base_layer\.)*lora_B\.")
_POSITION_HELP = (
    "A bare list pairs by position: for each layer, number_experts A's, then as many B's. Pass "
    "altopt.lora_param_groups(model), or put other parameters in a group with 'precondition': False"
)


class Pair(NamedTuple):
    a: Location
    b: Location


def factor_name(name: str) -> tuple[str, str] | None:
    """For the name of a factor, "A" or "B", and the name of its partner."""
    match = _FACTOR_NAME.fullmatch(name)
    if not match or name.endswith(".bias"):
        return None
    before, letter, after = match.groups()
    return letter, f"{before}{'B' if letter == 'A' else 'A'}{after}"


def pairs_by_name(groups: Groups, only_packed: bool = False) -> list[Pair]:
    """The pairs of all named groups, or only those that hold several experts. A pair may span two groups."""
    factors: dict[str, tuple[Location, str, str]] = {}
    for group, locations in _locations(groups):
        for name, location in zip(group.get("param_names", ()), locations, strict=False):
            if parts := factor_name(name):
                if name in factors:
                    raise ValueError(f"two parameters are named {name!r}, so their partners cannot be told apart")
                factors[name] = (location, *parts)
    pairs = []
    for name, (location, letter, partner) in factors.items():
        if partner not in factors and not only_packed:
            raise ValueError(
                f"{location.slot(groups).name} has no partner {partner!r} among the preconditioned parameters. "
                "Pass both factors, even if one is frozen, as altopt.lora_param_groups(model) does"
            )
        if letter == "B" or partner not in factors:
            continue
        if PACKED_NAME.search(partner) and "packed" not in groups[location.group_number] and not only_packed:
            raise ValueError(
                f"{name!r} looks like packed experts, whose number its name does not tell. Pass "
                "altopt.lora_param_groups(model), or give its group 'packed': {} to step the stack as one pair"
            )
        pair = Pair(location, factors[partner][0])
        if not only_packed or ((shape := _shape(groups, pair)) and shape.experts > 1):
            shape_of(groups, pair)
            pairs.append(pair)
    return pairs


def pairs_by_position(groups: Groups, number_experts: int | None) -> list[Pair]:
    """The pairs of the bare groups. `number_experts` is for those with none of their own; None leaves those out."""
    pairs = []
    for group, locations in _locations(groups):
        experts = group["number_experts"] or number_experts
        if not experts or "param_names" in group or sum(param.ndim > 1 for param in group["params"]) < 2:
            continue
        for start in range(0, len(locations), 2 * experts):
            layer = locations[start : start + 2 * experts]
            if len(layer) < 2 * experts:
                first, last = layer[0].slot(groups).name, layer[-1].slot(groups).name
                left = f"{first} is" if len(layer) == 1 else f"{first} to {last} are"
                raise ValueError(f"{left} left over with number_experts={experts}. {_POSITION_HELP}")
            for pair in map(Pair, layer[:experts], layer[experts:]):
                shape = shape_of(groups, pair, f" with number_experts={experts}. {_POSITION_HELP}")
                a, b = pair.a.slot(groups), pair.b.slot(groups)
                if shape.rank**2 * shape.experts > max(a.param.numel(), b.param.numel()):
                    raise ValueError(
                        f"{a.name} and {b.name} pair at rank {shape.rank}, above both their widths; is B before A? "
                        "If that rank is meant, pass named parameters"
                    )
                pairs.append(pair)
    return pairs


def _locations(groups: Groups) -> Iterator[tuple[dict[str, Any], list[Location]]]:
    start = 0
    for number, group in enumerate(groups):
        count = len(group["params"])
        if group.get("precondition", True):
            yield group, [Location(start + index, number, index) for index in range(count)]
        start += count


def shape_of(groups: Groups, pair: Pair, advice: str = "") -> PairShape:
    """The shape is read from the factors as they are now, and one that does not pair is refused."""
    first, second = pair.a.slot(groups), pair.b.slot(groups)
    shape = _shape(groups, pair)
    if shape is None:
        raise ValueError(f"{first.name} and {second.name} do not pair as A (rank × in) and B (out × rank){advice}")
    if not 1 <= shape.rank <= MAX_RANK:
        raise ValueError(f"{first.name} and {second.name} have rank {shape.rank}; altopt takes 1 to {MAX_RANK}{advice}")
    return shape


def _shape(groups: Groups, pair: Pair) -> PairShape | None:
    first = pair.a.slot(groups)
    a, b, group = first.param.shape, pair.b.slot(groups).param.shape, first.group
    if len(a) < 2 or len(b) < 2 or not a.numel() or not b.numel():
        return None
    experts = group["packed"].get(group["param_names"][first.index_in_group], 1) if "packed" in group else 1
    matrices = math.prod(b[2:]) == 1  # A convolution's B is 1×1, and its A counts as (rank, everything else).
    if matrices and experts == 1 and a[0] == b[1]:
        return PairShape(a[0])
    if len(a) == len(b) == 3 and a[0] == b[0] and a[1] == b[2]:
        return PairShape(a[1], a[0])
    if len(b) == 2 and a[0] == b[1] and a[0] % experts == 0:  # PEFT's `target_parameters`.
        return PairShape(a[0] // experts, experts, interleaved=True)
    if matrices and a[0] == b[1] * experts and b[0] % experts == 0:  # A grouped convolution.
        return PairShape(b[1], experts)
    return None
