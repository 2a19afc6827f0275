"""The groups that a Trainer or its subclass makes, beside the finer ones that a method needs.

Each of our groups lies within one of the Trainer's, its origin, and has that one's rate and other keys.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler
from transformers import Trainer, TrainingArguments

from altopt._compat import INNER_SCHEDULERS, SCHEDULER_LAST_RATES, calling_objects
from altopt.hf.choice import settings_in
from altopt.hf.narrow import round_reference_alike
from altopt.models.kinds import unwrapped_model
from altopt.optim.slots import Group
from altopt.recipes import Choice, Placement, build, never_decaying

BY_GROUP = ("base_lrs", SCHEDULER_LAST_RATES, "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums")
"""The attributes in which torch's schedulers keep a value for each group."""
_RATES = ("lr", "initial_lr", "max_lr", "min_lr", "base_lrs", SCHEDULER_LAST_RATES, "max_lrs")
given_groups = weakref.WeakKeyDictionary[Optimizer, list[Group]]()
"""For each optimizer that `FromGroups` has built, the Trainer's groups, with the names of their parameters."""

_origins = weakref.WeakKeyDictionary[Optimizer, dict[Any, tuple[int, float]]]()
"""And for each parameter's name, the index of its group among those, and its multiple of that group's rate."""


class FromGroups(Optimizer):
    """Calling it gives the chosen optimizer. The Trainer shows its groups only to an `Optimizer` subclass."""

    def __new__(cls, params: Any, *, choice: Choice, trained: nn.Module, args: TrainingArguments, **shared: Any) -> Any:
        model, given, settings = unwrapped_model(trained), list(params), settings_in(args)
        given = given if given and isinstance(given[0], dict) else [{"params": given}]
        given = [group | {"params": [param for param in group["params"] if param.requires_grad]} for group in given]
        names = {param: name for name, param in model.named_parameters() if param.requires_grad}
        if {param for group in given for param in group["params"]} != names.keys():
            raise ValueError(
                "the Trainer's groups do not hold just the model's trainable parameters; freeze those that are to be "
                "left out, or build the optimizer yourself"
            )
        decaying = set(Trainer.get_decay_parameter_names(None, model))
        # The Trainer's own two groups give the same groups as `prepare` and `altopt.hf.optimizer` make.
        is_stock = [set(group) for group in given] == [{"params", "weight_decay"}] * 2
        is_stock = is_stock and all(names[param] in decaying for param in given[0]["params"])
        missed = {param for param in never_decaying(model) if choice.is_tuned and names.get(param) in decaying}
        placements: dict[Tensor, Placement] = {}
        for number, group in enumerate(given):
            keys = {key: value for key, value in (shared | group).items() if key != "params"}
            for key in ("lr", "weight_decay") if number == 0 else ("lr",):
                if keys.get(key) == settings[key]:
                    del keys[key]
            for param in group["params"]:
                own = keys | {"weight_decay": 0.0} if param in missed and is_stock else keys
                placements[param] = Placement(own, 0 if is_stock else number)
        optimizer = built_for_a_trainer(choice, model, args, placements)
        given_groups[optimizer] = [
            settings | shared | group | {"param_names": [names[param] for param in group["params"]]} for group in given
        ]
        home = {name: at for at, group in enumerate(given_groups[optimizer]) for name in group["param_names"]}
        _origins[optimizer] = {
            name: (home[name], group["lr"] / (given_groups[optimizer][home[name]]["lr"] or 1) or 1)
            for group in optimizer.param_groups
            for name in group["param_names"]
        }
        return optimizer


def scheduled_as_given(optimizer: Any, create: Callable[[], Any]) -> Any:
    """The scheduler that `create` makes for the Trainer's own groups, widened to ours; or None if it cannot be.

    A subclass may give a scheduler a list with a value for each of its groups. Only in torch's own schedulers are all
    such lists known, so any other must be made for our groups.
    """
    ours, known = optimizer.param_groups, _origins.get(optimizer, {})
    firsts = [next(iter(group.get("param_names", ())), None) for group in ours]
    if not known.keys() >= set(firsts):
        return None
    origins, ratios = zip(*map(known.__getitem__, firsts), strict=True)
    optimizer.param_groups = given = [optimizer.defaults | group for group in given_groups[optimizer]]
    before = [dict(group) for group in given]
    try:
        schedulers = list(_with_inner_ones([create()]))
    finally:
        optimizer.param_groups = ours
    if {type(each).__module__ for each in schedulers} != {lr_scheduler.__name__}:
        return None
    for group, origin, ratio in zip(ours, origins, ratios, strict=True):
        changed = {key: value for key, value in given[origin].items() if value is not before[origin].get(key)}
        changed["lr"] = given[origin]["lr"]
        group |= {key: value * ratio if key in _RATES else value for key, value in changed.items()}
    for scheduler in schedulers:
        for key in (key for key in BY_GROUP if len(vars(scheduler).get(key, ())) == len(given)):
            values = [getattr(scheduler, key)[origin] for origin in origins]
            scaled = [value * ratio for value, ratio in zip(values, ratios, strict=True) if key in _RATES]
            setattr(scheduler, key, scaled or values)
    return schedulers[0]


def built_for_a_trainer(choice: Choice, model: nn.Module, args: TrainingArguments, placements: Any) -> Optimizer:
    optimizer = build(choice, model, settings_in(args), placements)
    for trainer in {each for each in calling_objects() if isinstance(each, Trainer)}:
        round_reference_alike(trainer)
    optimizer.register_load_state_dict_pre_hook(_follow_saved_groups)
    return optimizer


def _follow_saved_groups(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    """Give the Trainer's scheduler a function for each of a checkpoint's groups, which the optimizer will take over.

    An earlier release grouped some models and subclasses in another way, and a scheduler saves no functions. The
    Trainer tells an optimizer nothing of its scheduler, so that is found among the callers.
    """
    live = optimizer.param_groups
    home = {name: number for number, group in enumerate(live) for name in group.get("param_names", ())}
    firsts = [next(iter(group.get("param_names", ())), None) for group in saved.get("param_groups", ())]
    schedulers = {each.lr_scheduler for each in calling_objects() if isinstance(each, Trainer)}
    for each in _with_inner_ones(list(schedulers)) if home.keys() >= set(firsts) else ():
        if len(functions := vars(each).get("lr_lambdas", ())) == len(live):
            each.lr_lambdas = [functions[home[name]] for name in firsts]
        for group in live if len(firsts) != len(live) else ():
            group.pop("initial_lr", None)  # It would tell the optimizer of a scheduler that cannot follow.


def _with_inner_ones(schedulers: Sequence[Any]) -> Iterator[Any]:
    for scheduler in filter(None, schedulers):
        yield scheduler
        yield from _with_inner_ones(vars(scheduler).get(INNER_SCHEDULERS, ()))
