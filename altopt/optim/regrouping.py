"""Which live parameter each place in a saved group means: the one of its name or, without names, of its position."""

from collections import Counter
from collections.abc import Sequence

from altopt._compat import CHECKPOINTED_MODULE, COMPILED_MODULE
from altopt.optim.slots import Group, slots_of

_WRAPPERS = {"module", COMPILED_MODULE, CHECKPOINTED_MODULE}


def arranged_as_saved(live: list[Group], saved: list[Group], matching: Sequence[str]) -> list[Group]:
    """A group of live parameters for each saved group. The result is `live` itself if the two are arranged alike.

    A new group has the options of the live one that is most like it, in its members and in the `matching` options.
    """
    ours, theirs = ([name for group in groups for name in _names(group)] for groups in (live, saved))
    our_sizes, their_sizes = ([len(group.get("params", ())) for group in groups] for groups in (live, saved))
    in_order = all(a == b or not (a and b) for a, b in zip(ours, theirs, strict=False))
    if our_sizes == their_sizes and in_order:
        return live
    if set(ours).isdisjoint(filter(None, theirs)):
        if our_sizes != their_sizes:
            raise ValueError(f"the state has groups of {their_sizes} parameters, the optimizer of {our_sizes}")
        return live
    _check_names(Counter(ours), Counter(theirs))
    if len(live) != len(saved) and any("initial_lr" in group for group in live):
        raise ValueError(
            f"the state has these parameters in {len(saved)} groups, but a scheduler was made for {len(live)}; pass "
            "the optimizer one group for each saved list of 'param_names', or load before making the scheduler"
        )
    slots, groups = dict(zip(ours, slots_of(live), strict=True)), []
    for group in saved:
        members = [slots[name] for name in _names(group)]
        shared = Counter(slot.group_number for slot in members)
        agrees = [all(group.get(key) == each.get(key) for key in matching) for each in live]
        likeness = [(shared[at] == len(members) == size, agrees[at], shared[at]) for at, size in enumerate(our_sizes)]
        names = [slot.group["param_names"][slot.index_in_group] for slot in members]
        contents = {"params": [slot.param for slot in members], "param_names": names}
        groups.append(live[likeness.index(max(likeness))] | contents)
    return groups


def _names(group: Group) -> list[str]:
    """The parameters' names, without what wrappers add. A parameter that has none gets an empty one.

    torch.distributed.checkpoint puts names in place of the positions, and reorders those but not 'param_names'.
    """
    keys = group.get("params", ())
    names = keys if all(isinstance(key, str) for key in keys) else group.get("param_names", ())
    if len(names) != len(keys):
        return [""] * len(keys)
    return [".".join(part for part in str(name).split(".") if part not in _WRAPPERS) for name in names]


def _check_names(ours: Counter[str], theirs: Counter[str]) -> None:
    for name in ours | theirs:
        if not name or (ours[name], theirs[name]) != (1, 1):
            raise ValueError(
                f"the state has {theirs[name]} parameters {f'named {name!r}' if name else 'without a name'} and the "
                f"optimizer has {ours[name]}, so they cannot be matched by name. If both list the same weights in the "
                "same order, delete 'param_names' from the saved groups"
            )
