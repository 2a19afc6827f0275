"""Which saved entry belongs to which parameter. Checkpoints mostly have only positions, and nothing is guessed."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from altopt.foreign.entries import Entry
from altopt.low_rank.geometry import geometry_of
from altopt.optim.slots import Slot

Order = nn.Module | Iterable[Any]
_LIST_THEM = "pass order= the parameters or groups that the old optimizer was given"


def matched(groups: list[list[Entry]], slots: Sequence[Slot], order: Order | None) -> dict[Tensor, Entry]:
    """An entry for each parameter of `slots`."""
    entries = [entry for group in groups for entry in group]
    if isinstance(order, nn.Module):
        pairs = _by_model(groups, slots, order)
    elif order is not None:
        pairs = _by_list(entries, _parameters(order))
    elif all(entry.name for entry in entries) and all("param_names" in slot.group for slot in slots):
        pairs = _by_name(entries, slots)
    else:
        pairs = _by_position(groups, slots)
    for slot in slots:
        entry = pairs.get(slot.param)
        if entry is None:
            raise ValueError(f"the checkpoint has no entry for {slot.name}")
        if entry.shape not in (None, slot.param.shape):
            raise ValueError(
                f"{entry.label} has shape {entry.shape}, which does not fit {slot.name}; "
                "if it is the same model in another order, pass order=model"
            )
    stepped = {slot.param for slot in slots}
    for param, entry in pairs.items():
        if entry.state and param not in stepped:
            raise ValueError(f"{entry.label} was being trained, but is not in the optimizer")
    return {slot.param: pairs[slot.param] for slot in slots}


def _parameters(items: Iterable[Any]) -> list[Tensor]:
    """Whatever an optimizer takes, as a flat list."""
    flat: list[Tensor] = []
    for item in [items] if isinstance(items, Tensor) else items:
        flat += _parameters(item["params"]) if isinstance(item, dict) else [item[1] if type(item) is tuple else item]
    return flat


def _by_list(entries: list[Entry], params: list[Tensor]) -> dict[Tensor, Entry]:
    if len(entries) != len(params):
        raise ValueError(f"the checkpoint has {len(entries)} parameters, and order has {len(params)}")
    return dict(zip(params, entries, strict=True))


def _by_name(entries: list[Entry], slots: Sequence[Slot]) -> dict[Tensor, Entry]:
    params = {slot.group["param_names"][slot.index_in_group]: slot.param for slot in slots}
    if len(params) < len(slots):
        raise ValueError(f"two of the optimizer's parameters have the same name; {_LIST_THEM}")
    for entry in entries:
        if entry.state and entry.name not in params:
            raise ValueError(
                f"the optimizer has no parameter named {entry.name!r}; if it was renamed, pass order=model"
            )
    return {params[entry.name]: entry for entry in entries if entry.name in params}


def _by_position(groups: list[list[Entry]], slots: Sequence[Slot]) -> dict[Tensor, Entry]:
    saved_sizes = [len(group) for group in groups if group]
    live_sizes = [len(slot.group["params"]) for slot in slots if slot.index_in_group == 0]
    if saved_sizes != live_sizes:
        raise ValueError(
            f"the checkpoint has groups of {saved_sizes} parameters, the optimizer of {live_sizes}; "
            "if it is the same model, pass order=model"
        )
    return _by_list([entry for group in groups for entry in group], [slot.param for slot in slots])


def _by_model(groups: list[list[Entry]], slots: Sequence[Slot], model: nn.Module) -> dict[Tensor, Entry]:
    """Each old group lists its parameters in the model's order: find the one way to merge them that fits."""
    live, count = {slot.param: slot for slot in slots}, sum(map(len, groups))
    params = list(model.parameters())
    if count != len(params):
        params = [param for param in params if param.requires_grad]
    if count != len(params):
        raise ValueError(f"the checkpoint has {count} parameters, and the model trains {len(params)}")
    projected = {param for param, slot in live.items() if geometry_of(slot)}
    # Where only one side is projected, the refusal that names that comes later.
    tells = bool(projected) and any(entry.is_projected for group in groups for entry in group)
    has_both = len({entry.is_muon for group in groups for entry in group}) > 1

    def fits(entry: Entry, param: Tensor) -> bool:
        orthogonalised = param in live and bool(live[param].group.get("use_muon")) and param.ndim > 1
        same_method = not has_both or entry.is_muon == orthogonalised
        same_projection = not tells or entry.is_projected == (param in projected)
        return not entry.state or (same_method and entry.shape == param.shape and same_projection)

    # For each count of entries taken from every group, up to two ways of getting there.
    ways: dict[tuple[int, ...], list[tuple[Entry, ...]]] = {(0,) * len(groups): [()]}
    for param in params:
        before, ways = ways, {}
        for taken, paths in before.items():
            for number, (group, index) in enumerate(zip(groups, taken, strict=True)):
                if index < len(group) and fits(group[index], param):
                    found = ways.setdefault((*taken[:number], index + 1, *taken[number + 1 :]), [])
                    found += [(*path, group[index]) for path in paths[: 2 - len(found)]]
        if not ways:
            name = live[param].name if param in live else f"a parameter of shape {tuple(param.shape)}"
            raise ValueError(
                f"no entry of the checkpoint has the shape and projection of {name} in the model's order; "
                f"if it is the same model with the same weights projected, {_LIST_THEM}"
            )
        if len(ways) > len(params):  # Many groups of equal shapes; the search would not end.
            break
    paths = [path for each in ways.values() for path in each]
    if len(paths) > 1:
        raise ValueError(f"the checkpoint's groups fit the model in more than one way; {_LIST_THEM}")
    return dict(zip(params, paths[0], strict=True))
