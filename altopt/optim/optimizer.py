"""The one optimizer. It keeps groups and state, checks them, and runs the plans that its rules write."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT
from torch.utils.weak import WeakIdKeyDictionary

from altopt import _compat
from altopt._warnings import warn
from altopt.kernels.backends import check_backend_name
from altopt.kernels.tensors import PLAIN_TYPES
from altopt.optim import saved_groups, saved_state
from altopt.optim.capture import refuse_graph_capture
from altopt.optim.nonfinite import SkipWatch
from altopt.optim.options import check_number, misspelt_keys, options_from_torch
from altopt.optim.planned_step import PlannedStep, Unit
from altopt.optim.rule import Rule
from altopt.optim.shards import Tile, local, part_of, splitting_groups
from altopt.optim.slots import WHAT_WORKS, Group, Slot, check_placement, check_slot, slots_of, with_gradient_in_place
from altopt.optim.state import AFRESH, Layout, State, keys_of, settled


class Stepper(Protocol):
    def _on_step(self) -> None: ...

    def _drop_window(self) -> None: ...


class RuleOptimizer(Optimizer):
    """A subclass is a constructor: it names its algorithm and rules, and passes its defaults."""

    _algorithm: ClassVar[str]
    """Optimizers load each other's state if they agree in this."""
    _late_defaults: ClassVar[Mapping[str, Any]] = {"maximize": False}
    """Options that checkpoints of format 1 lack. Groups lack them too, unless they are set."""
    stepper: Stepper | None = None
    """Set while `step_in_backward` has taken over."""
    _constructed = False
    _reads_shapes = False
    """Whether any matrix that it was given has a rule that is not elementwise."""

    def __init__(self, params: ParamsT, defaults: Group, backend: str = "auto", **torch_keywords: Any) -> None:
        check_backend_name(backend)
        self._backend_choice = backend
        self._last_backend: str | None = None
        self._start_afresh()
        defaults = defaults | options_from_torch(type(self).__name__, torch_keywords)
        check_number("lr", defaults["lr"])
        self._check_group(defaults | {"params": []})
        unset = [key for key, default in self._late_defaults.items() if defaults.get(key) == default]
        # The labels live in the groups because torch.distributed.checkpoint drops other top-level keys.
        labels = {"algorithm": self._algorithm, "format_version": saved_groups.FORMAT_VERSION}
        super().__init__(params, {key: value for key, value in defaults.items() if key not in unset} | labels)
        self._constructed = True
        self._check_parameters(self.slots())

    def _make_rules(self) -> Sequence[Rule]:
        """The last one takes all parameters that the others leave."""
        raise NotImplementedError

    def _start_afresh(self) -> None:
        """Set up all that is no part of the state."""
        self.rules, self._skips = self._make_rules(), SkipWatch()
        scheduled = {key for rule in self.rules for key in rule.scheduled}
        self._fixed_options = list({key: None for rule in self.rules for key in rule.options if key not in scheduled})
        self._current_codes = WeakIdKeyDictionary()
        """The moments that are known to be in today's format, whatever their group's label says."""
        self._planned: dict[int, PlannedStep] = {}
        """By the position of the first parameter: stepping during backward takes a few at a time."""

    @property
    def backend(self) -> str | None:
        """The backend that the last step used; None before the first."""
        return self._last_backend

    @property
    def backend_choice(self) -> str:
        """The `backend` argument."""
        return self._backend_choice

    def add_param_group(self, param_group: Group) -> None:
        # torch refuses to mix groups with and without names, which adding to our own named groups would do.
        earlier, self.param_groups = self.param_groups, []
        try:
            super().add_param_group(param_group)
        finally:
            self.param_groups = earlier
        params = set(map(id, param_group["params"]))
        if any(not params.isdisjoint(map(id, group["params"])) for group in earlier):
            raise ValueError("some parameters appear in more than one parameter group")
        if len(params) != len(param_group["params"]):
            raise ValueError("a parameter appears twice in one group, and would be stepped twice")
        with ExitStack() as undo:
            earlier.append(param_group)
            undo.callback(earlier.pop)
            self._adopt_group(param_group, slots_of(earlier, len(earlier) - 1))
            undo.pop_all()

    def _adopt_group(self, group: Group, slots: list[Slot]) -> None:
        check_number("lr", group["lr"])
        group.update(algorithm=self._algorithm, format_version=saved_groups.FORMAT_VERSION)  # It may copy a saved one.
        for rule in self.rules:
            rule.adopt_group(group, slots)
        self._check_group(group)
        for slot in slots:
            check_placement(slot)
        known = {*self.defaults, *(key for rule in self.rules for key in rule.options), "params", "param_names"}
        for key, meant in misspelt_keys(group, known).items():
            warn(f"the group key {key!r} has no effect; did you mean {meant!r}?")
        if self._constructed:
            self._check_parameters(slots)

    def _check_parameters(self, new: Sequence[Slot]) -> None:
        for rule in self.rules:
            rule.check_parameters(self)
        self._check_tiles(new)
        self._reads_shapes |= any(slot.param.ndim > 1 and not self._rule_of(slot).elementwise for slot in new)

    def _check_tiles(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            if isinstance(part_of(slot.param), Tile) and not self._rule_of(slot).elementwise:
                placements = getattr(slot.param, "placements", None)
                raise ValueError(f"{slot.name} is placed as {placements}, but its method needs Shard(0); {WHAT_WORKS}")

    def _check_not_flattened(self) -> None:
        """ZeRO puts one unmarked vector in place of each group's parameters, which would get plain AdamW."""
        members = (group["params"] for group in self.param_groups)
        if self._reads_shapes and all(len(each) < 2 and all(param.ndim == 1 for param in each) for each in members):
            raise ValueError(
                f"the parameters were flattened, as by DeepSpeed ZeRO, but this method needs their shapes; {WHAT_WORKS}"
            )

    def _check_group(self, group: Group) -> None:
        for rule in self.rules:
            rule.check_group(group)

    def slots(self) -> list[Slot]:
        """Every parameter, with its gradient and its group."""
        return slots_of(self.param_groups)

    def _survey(self) -> list[Any]:
        return [rule.survey(self) for rule in self.rules]

    def _rule_of(self, slot: Slot) -> Rule:
        """It holds from the last `_survey` on."""
        return next(rule for rule in self.rules if rule.takes(slot))

    def layout_of(self, slot: Slot) -> Layout:
        """The state that a parameter gets."""
        return self._rule_of(slot).layout(slot)

    def _units(self, slots: Sequence[Slot]) -> list[Unit]:
        """The slots in the sets that step together. A member that is not among them comes without its gradient."""
        given, units = {slot.position: slot for slot in slots}, {}
        for slot in slots:
            rule = self._rule_of(slot)
            members = [given.get(each.position) or each.slot(self.param_groups) for each in rule.together(slot)]
            units[members[0].position] = Unit(rule, members)
        return list(units.values())

    @_compat.never_traced
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. Returns what `closure` returns."""
        refuse_graph_capture()
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._check_not_flattened()
        slots = [slot for slot in self.slots() if slot[1] is not None]
        for rule in self.rules:
            slots = rule.gradients(slots, self.state)
        if self._asks_only_for_state(slots):
            self._survey()
            for slot in slots:
                check_slot(slot)
                self.state[slot.param] = settled(slot, self.layout_of(slot), {})
        elif self.stepper is not None:
            self.stepper._on_step()
        else:
            self._step_slots(slots)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        if self.stepper is not None:
            self.stepper._drop_window()

    @torch.no_grad()
    def _step_slots(self, slots: Sequence[Slot]) -> None:
        """Until the plan starts to run, an error leaves everything as it was."""
        if slots:
            self._migrate_live_state()
            if not {type(slot[1]) for slot in slots}.issubset(PLAIN_TYPES):
                slots = list(map(with_gradient_in_place, slots))
            groups = {slot.group_number: slot.group for slot in slots}.values()
            for group in groups:
                self._check_group(group)
            fixed = (group.get(key) for group in groups for key in self._fixed_options)
            options = self._survey(), [value.item() if isinstance(value, Tensor) else value for value in fixed]
            with ExitStack() as undo:
                planned = self._planned.get(slots[0].position)
                if planned is None or not (inputs := planned.inputs_if_it_fits(self, slots, options)):
                    planned = self._planned[slots[0].position] = self._plan(slots, options, undo)
                    inputs = planned.inputs(self, slots)
                if (prepared := planned.prepare(slots, inputs, undo)) is not slots:
                    planned = self._plan(prepared, options, undo)
                    inputs = planned.inputs(self, prepared)
                self._last_backend = planned.run(self.param_groups, inputs, undo, self._skips)
        self._skips.report()

    def _plan(self, slots: Sequence[Slot], options: Any, undo: ExitStack) -> PlannedStep:
        units = self._units(slots)
        for slot in (slot for unit in units for slot in unit.slots):
            check_slot(slot)
        self._check_tiles(slots)
        layouts = {slot.position: unit.rule.layout(slot) for unit in units for slot in unit.stepped}
        exclusive = {key for rule in self.rules for key in rule.exclusive_state}
        for slot in (slot for unit in units for slot in unit.stepped):
            layout, state = layouts[slot.position], self.state.get(slot.param) or {}
            new = settled(slot, layout, state)
            if strays := exclusive.intersection(state).difference(layout):
                raise ValueError(f"the state of {slot.name} has {min(strays)!r}, which does not apply to it. {AFRESH}")
            undo.callback(self._set_state, slot.param, dict(state))
            self._set_state(slot.param, new)
        return PlannedStep(self, slots, options, units, layouts, self._backend_choice)

    def _set_state(self, param: Tensor, new: State) -> None:
        """In place, since the user may hold the dict."""
        self.state[param].clear()
        self.state[param].update(new)
        self._current_codes.update(dict.fromkeys(saved_state.codes_in(new)))
        if not new:
            del self.state[param]

    @torch.no_grad()
    def _migrate_live_state(self) -> None:
        """Unpickling and `ZeroRedundancyOptimizer` put older groups and state in place without `load_state_dict`."""
        newest = saved_groups.FORMAT_VERSION
        for number, group in enumerate(self.param_groups):
            if (version := group.get("format_version", newest)) == newest:
                continue
            saved_groups.check_format_version(version, newest)
            self._survey()
            for slot in self.slots():
                if slot.group_number == number and (state := self.state.get(slot.param)):
                    new = saved_state.migrated(slot, self.layout_of(slot), state, version, self._current_codes)
                    self._set_state(slot.param, new)
            group["format_version"] = newest

    def _asks_only_for_state(self, slots: Sequence[Slot]) -> bool:
        """Whether this is torch.distributed.checkpoint's dummy step, which must not count as a step."""
        if not slots or any(group["lr"] != 0 for group in self.param_groups):
            return False
        if any(self.state.get(slot.param) for slot in self.slots()):
            return False
        used = [local(slot.grad).count_nonzero() for slot in slots]
        for slot, count in zip(slots, used, strict=True):
            # Shards must agree, or some would go on to a collective alone.
            for group in splitting_groups(slot.grad):
                torch.distributed.all_reduce(count, group=group)
        return not any(used)

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values only. With sharded parameters, every process must call it."""
        self._migrate_live_state()
        with self.register_state_dict_post_hook(lambda _, packed: self._export(packed), prepend=True):
            return super().state_dict()

    def _export(self, packed: dict[str, Any]) -> None:
        # A flattened state is read back by the live groups' keys, so it must have them all.
        always = self._late_defaults if _compat.is_saving_flattened_state() else self.defaults
        groups = [saved_groups.saved_group(each, self._late_defaults, always) for each in packed["param_groups"]]
        slots, states = self.slots(), packed["state"]
        live = [states.pop(slot.position, None) for slot in slots]
        saved = {}
        if any(live):
            self._survey()
            # torch.distributed.checkpoint asks a checkpoint for the state of idle experts too.
            for slot in (slot for slot in slots if live[slot.position] or slot.param.requires_grad):
                layout, group = self.layout_of(slot), groups[slot.group_number]
                saved[slot.position] = saved_state.saved_state(slot, layout, live[slot.position] or {})
                if added := saved[slot.position].keys() - keys_of(layout):
                    group[saved_groups.USER_KEYS] = sorted({*added, *group.get(saved_groups.USER_KEYS, ())}, key=str)
        if slots and _compat.is_loading_full_state():  # It fails if it finds no tensor, and SGD's state has none.
            groups[0][saved_groups.DEVICE_HINT] = torch.empty(0, device=slots[0].param.device)
        packed.update(state=saved | states, param_groups=groups)

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take in the whole state, or raise `ValueError` and leave the optimizer as it was."""
        # torch's own would cast uint8 codes to the parameter's dtype, and garble strings.
        pre_hooks, post_hooks = _compat.load_hooks(self)
        for hook in pre_hooks:
            state_dict = dict(state_dict)
            state_dict = hook(self, state_dict) or state_dict
        saved = saved_groups.groups_in(state_dict, self.param_groups)
        groups = [self._merged(live, each) for live, each in zip(self.param_groups, saved, strict=True)]
        entries, states = saved_groups.entries_in(state_dict), {}
        if any(entries.get(key) for group in saved for key in group["params"]):
            self._survey()
        for slot in slots_of(groups):
            group = saved[slot.group_number]
            if entry := entries.pop(group["params"][slot.index_in_group], None):
                then = {**slot.group, **self._late_defaults, **group, "params": slot.group["params"]}
                saved_state.check_all_arrived(
                    slot, self.layout_of(slot), self.layout_of(slot._replace(group=then)), entry
                )
                labels = group["format_version"], group.get(saved_groups.USER_KEYS, ())
                states[slot.param] = saved_state.restored_state(slot, self.layout_of(slot), entry, *labels)
        others = copy.deepcopy(entries)  # What is left is under keys that are no parameters.
        for live, group in zip(self.param_groups, groups, strict=True):
            live.update(group, format_version=saved_groups.FORMAT_VERSION)
        self.state.clear()
        for param, state in states.items():
            self._set_state(param, state)
        self.state.update(others)
        if self.stepper is not None:
            self.stepper._drop_window()
        for hook in post_hooks:
            hook(self)

    def _merged(self, live: Group, saved: Group) -> Group:
        unsaved = {key: default for key, default in self._late_defaults.items() if key in live}
        matching, kept = ([key for rule in self.rules for key in getattr(rule, name)] for name in ("matching", "kept"))
        group = saved_groups.merged_group(live, unsaved | saved, matching, kept)
        self._check_group(group)
        return group

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            key: getattr(self, key) for key in ("_backend_choice", "_last_backend", "_reads_shapes")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._constructed = True
        self._start_afresh()
        self._migrate_live_state()
        self.defaults["format_version"] = saved_groups.FORMAT_VERSION


def unwrapped(optimizer: Any) -> Optimizer:
    """The optimizer inside Accelerate's and DeepSpeed's wrappers."""
    while hasattr(inner := getattr(optimizer, "optimizer", None), "param_groups"):
        optimizer = inner
    return optimizer
