"""The one optimizer. It keeps groups and state, checks them, and runs the plans that its rules write."""

import copy
import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from operator import itemgetter
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT
from torch.utils.weak import WeakIdKeyDictionary

from altopt import _compat
from altopt.kernels.backends import check_backend_name
from altopt.kernels.tensors import PLAIN_TYPES
from altopt.models.saved_weights import mend_a_running_trainer
from altopt.narrow.tensor import NarrowWeight
from altopt.optim import saved_groups, saved_state
from altopt.optim.capture import refuse_graph_capture
from altopt.optim.nonfinite import SkipWatch
from altopt.optim.options import check_number, misspelt_keys, options_from_torch
from altopt.optim.overrides import WIDENED, check_overrides, count_of_overrides, widened
from altopt.optim.planned_step import GradientForm, Inputs, PlannedStep, Unit
from altopt.optim.regrouping import arranged_as_saved
from altopt.optim.rule import Rule
from altopt.optim.shards import Tile, is_dtensor, local, part_of
from altopt.optim.slots import (
    WHAT_WORKS,
    Group,
    Slot,
    check_placement,
    check_slot,
    moved_part,
    slots_of,
    with_gradient_in_place,
)
from altopt.optim.state import AFRESH, Count, Layout, State, keys_of, settled

_log = logging.getLogger(__name__)
_MOST_RESTING = 16
"""With this many resting parameters for each that steps, a new plan for the few is cheaper than checking them all."""


class Stepper(Protocol):
    def _on_step(self) -> None: ...

    def _on_load(self) -> None: ...

    def _drop_window(self) -> None: ...


class RuleOptimizer(Optimizer):
    """A subclass is a constructor: it names its algorithm and rules, and passes its defaults."""

    _algorithm: ClassVar[str]
    """Optimizers load each other's state if they agree in this."""
    _other_algorithms: ClassVar[Mapping[str, Group]] = {}
    """What else a new group's `algorithm` may say, as Dion's groups do, with the options that it then means."""
    _late_defaults: ClassVar[Mapping[str, Any]] = {"maximize": False}
    """Options that checkpoints of format 1 lack. Groups lack them too, unless they are set."""
    stepper: Stepper | None = None
    """It is set while `step_in_backward` has taken over."""
    takes_narrow_weights = True
    """A step of any other optimizer on those is refused."""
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
        """The last rule takes all parameters that the others leave."""
        raise NotImplementedError

    def _start_afresh(self) -> None:
        """Set up all that is no part of the state."""
        self.rules, self._skips = self._make_rules(), SkipWatch()
        scheduled = {key for rule in self.rules for key in rule.scheduled}
        self._fixed_options = list({key: None for rule in self.rules for key in rule.options if key not in scheduled})
        self._current_codes = WeakIdKeyDictionary()
        """The moments that are known to be in today's format, whatever their group's label says."""
        self._planned: dict[Hashable, PlannedStep] = {}
        """Most keys are the position of the first parameter, since stepping during backward takes a few at a time."""
        self._forms: dict[tuple[int, torch.Size], GradientForm] = {}
        """The form in which each gradient last came, by its parameter's position and shape."""

    @property
    def backend(self) -> str | None:
        """The backend that the last step used; None before the first."""
        return self._last_backend

    @property
    def backend_choice(self) -> str:
        """The `backend` argument."""
        return self._backend_choice

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._read_algorithm(param_group)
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

    def _read_algorithm(self, group: Group) -> None:
        name = str(group.get("algorithm", self._algorithm)).partition("+")[0]  # The group may copy a saved one.
        for key, value in self._other_algorithms.get(name, {}).items():
            if group.setdefault(key, value) != value:
                raise ValueError(f"a group has algorithm={name!r}, which contradicts its {key}={group[key]!r}")
        if name == self._algorithm or name in self._other_algorithms:
            group.update(algorithm=self._algorithm, format_version=saved_groups.FORMAT_VERSION)

    def _adopt_group(self, group: Group, slots: list[Slot]) -> None:
        check_number("lr", group["lr"])
        for rule in self.rules:
            rule.adopt_group(group, slots)
        self._check_group(group)
        for slot in slots:
            check_placement(slot)
        options = {*self.defaults, *(key for rule in self.rules for key in rule.options)}
        for key, meant in misspelt_keys(group, options).items():
            raise ValueError(f"the group key {key!r} would have no effect; did you mean {meant!r}? If not, rename it")
        if self._constructed:
            self._check_parameters(slots)

    def _check_parameters(self, new: Sequence[Slot]) -> None:
        for rule in self.rules:
            rule.check_parameters(self)
        self._check_tiles(new)
        self._reads_shapes |= any(slot.param.ndim > 1 and not self._rule_of(slot).elementwise for slot in new)

    def _check_tiles(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            if isinstance(part_of(slot.param), Tile):
                self._rule_of(slot).check_tile(slot)

    def _check_not_flattened(self) -> None:
        """ZeRO puts one unmarked vector in place of each group's parameters, which would get plain AdamW."""
        members = (group["params"] for group in self.param_groups)
        if self._reads_shapes and all(len(each) < 2 and all(param.ndim == 1 for param in each) for each in members):
            raise ValueError(
                f"the parameters were flattened, as by DeepSpeed ZeRO, but this method needs their shapes; {WHAT_WORKS}"
            )

    def _check_group(self, group: Group) -> None:
        if str(name := group.get("algorithm", self._algorithm)).partition("+")[0] != self._algorithm:
            offered = " or ".join(map(repr, (self._algorithm, *self._other_algorithms)))
            raise ValueError(
                f"{type(self).__name__} cannot give a group algorithm={name!r}; a new one may say {offered}"
            )
        for rule in self.rules:
            rule.check_group(group)

    def slots(self) -> list[Slot]:
        """Every parameter, with its gradient and its group."""
        return slots_of(self.param_groups)

    def _survey(self) -> list[Any]:
        return [rule.survey(self) for rule in self.rules]

    def _rule_of(self, slot: Slot) -> Rule:
        """The rule that takes this slot, as of the last `_survey`."""
        return next(rule for rule in self.rules if rule.takes(slot))

    def layout_of(self, slot: Slot, state: Mapping[str, Any] | None = None) -> Layout:
        """The state that a parameter gets. `state` is what it has, if that is not the live one."""
        slot = widened(slot, self.state.get(slot.param, {}) if state is None else state)
        layout = self._rule_of(slot).layout(slot)
        return {**layout, WIDENED: Count(advances=False, optional=True)} if WIDENED in slot.group else layout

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
        every = self.slots()
        slots = [slot for slot in every if slot[1] is not None]
        for rule in self.rules:
            slots = rule.gradients(slots, self.state)
        if not self.state and _compat.is_allocating_state():  # This dummy step of a checkpoint's must not count.
            self._survey()
            for slot in slots:
                check_slot(slot)
                self.state[slot.param] = settled(slot, self.layout_of(slot), {})
        elif self.stepper is not None:
            self.stepper._on_step()
        else:
            self._step_slots(slots, every if len(slots) < len(every) else ())
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        if self.stepper is not None:
            self.stepper._drop_window()

    @torch.no_grad()
    def _step_slots(self, slots: Sequence[Slot], every: Sequence[Slot] = ()) -> None:
        """Until the plan starts to run, an error leaves everything as it was. The plan may cover more of `every`."""
        if slots:
            self._migrate_live_state()
            if not {type(slot[1]) for slot in slots}.issubset(PLAIN_TYPES):
                slots = list(map(with_gradient_in_place, slots))
            with ExitStack() as undo:
                planned, inputs = self._widest_plan(slots, self._resting(every), undo)
                if (prepared := planned.prepare(inputs, undo)) is not inputs.slots:
                    planned, inputs = self._kept_plan("prepared", [s for s in prepared if s.grad is not None], undo)
                self._last_backend = planned.run(inputs, undo, self._skips)
        self._skips.report()

    def _resting(self, every: Sequence[Slot]) -> list[Slot]:
        """The parameters without a gradient that have stepped before, and may again.

        This follows from the state alone, so that a resumed run forms the same batches, and rounds in the same way.
        """
        idle = (slot for slot in every if slot[1] is None and slot[0].requires_grad)
        steps = ((slot, self.state.get(slot[0], {}).get("step")) for slot in idle)
        return [slot for slot, step in steps if isinstance(step, Tensor) or step]

    def _widest_plan(self, slots: Sequence[Slot], resting: list[Slot], undo: ExitStack) -> tuple[PlannedStep, Inputs]:
        """Choose a plan that covers the resting parameters too, if possible, so that it lasts while gradients vary."""
        if not resting:
            return self._kept_plan(slots[0].position, slots, undo)
        if len(resting) < _MOST_RESTING * len(slots):
            self._survey()
            # All processes must agree on the collectives of a rule that reads sharded matrices.
            resting = [slot for slot in resting if not is_dtensor(slot[0]) or self._rule_of(slot).elementwise]
            covered = sorted([*slots, *resting], key=itemgetter(3))
            try:
                planned, inputs = self._kept_plan(covered[0].position, covered, undo)
                if not resting or planned.lets_units_rest:
                    return planned, inputs
            except (TypeError, ValueError):  # A fault of a resting parameter stops no step. Any other recurs below.
                self._forms.clear()
        return self._kept_plan(("alone", slots[0].position), slots, undo)

    def _kept_plan(self, key: Hashable, slots: Sequence[Slot], undo: ExitStack) -> tuple[PlannedStep, Inputs]:
        """The plan that is kept under `key`, written anew if it does not fit."""
        groups = {slot[4]: slot[2] for slot in slots}.values()
        for group in groups:
            self._check_group(group)
        fixed = (group.get(option) for group in groups for option in self._fixed_options)
        options = self._survey(), count_of_overrides(), [v.item() if isinstance(v, Tensor) else v for v in fixed]
        planned = self._planned.get(key)
        if planned is None or not (inputs := planned.inputs_if_it_fits(self, slots, options)):
            planned = self._planned[key] = self._plan(slots, options, undo)
            inputs = planned.inputs_if_it_fits(self, slots, options)
            assert inputs
        return planned, inputs

    def _plan(self, given: Sequence[Slot], options: Any, undo: ExitStack) -> PlannedStep:
        slots, forms = [], []
        for slot in given:
            check_slot(slot := widened(slot, self.state.get(slot.param, {})))
            check_overrides(slot)
            if is_narrow := type(slot.param) is NarrowWeight:
                self._rule_of(slot).make_room(slot)
            if slot.grad is not None:
                self._forms[slot.position, slot.param.shape] = GradientForm.of(local(slot.grad), slot.condensed)
            elif (slot.position, slot.param.shape) not in self._forms:
                self._forms[slot.position, slot.param.shape] = GradientForm.of(
                    moved_part(slot.param).detach(), is_narrow
                )
            forms.append(form := self._forms[slot.position, slot.param.shape])
            # A resting parameter stands in for its own gradient. The plan reads only the form.
            slots.append(slot._replace(grad=slot.param, condensed=form.condensed) if slot.grad is None else slot)
        units = self._units(slots)
        for slot in (slot for unit in units for slot in unit.slots if slot.grad is None):
            check_slot(slot)
        self._check_tiles(slots)
        layouts = {slot.position: self.layout_of(slot) for unit in units for slot in unit.stepped}
        exclusive = {key for rule in self.rules for key in rule.exclusive_state}
        for slot in (slot for unit in units for slot in unit.stepped):
            layout, state = layouts[slot.position], self.state.get(slot.param) or {}
            new = settled(slot, layout, state)
            if strays := exclusive.intersection(state).difference(layout):
                raise ValueError(f"the state of {slot.name} has {min(strays)!r}, which does not apply to it. {AFRESH}")
            undo.callback(self._set_state, slot.param, dict(state))
            self._set_state(slot.param, new)
        return PlannedStep(self, slots, options, units, layouts, forms, self._backend_choice)

    def _set_state(self, param: Tensor, new: State) -> None:
        """Replace a parameter's state in place, since the user may hold the dict."""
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

    def state_dict(self) -> dict[str, Any]:
        """The result has only tensors and plain values. With sharded parameters, every process must call it."""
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
        mend_a_running_trainer()
        # torch's own would cast uint8 codes to the parameter's dtype, and garble strings.
        pre_hooks, post_hooks = _compat.load_hooks(self)
        for hook in pre_hooks:
            state_dict = dict(state_dict)
            state_dict = hook(self, state_dict) or state_dict
        saved = saved_groups.groups_in(state_dict, self.param_groups)
        matching = [key for rule in self.rules for key in rule.matching]
        kept = [key for rule in self.rules for key in rule.kept]
        arranged, groups = arranged_as_saved(self.param_groups, saved, matching), []
        for live, each in zip(arranged, saved, strict=True):
            unsaved = {key: default for key, default in self._late_defaults.items() if key in live}
            groups.append(saved_groups.merged_group(live, unsaved | each, matching, kept))
            self._check_group(groups[-1])
        entries, live_groups = saved_groups.entries_in(state_dict), self.param_groups
        try:
            self.param_groups = groups  # The rules find pairs there.
            states = self._restored_states(saved, entries)
        finally:
            self.param_groups = live_groups
        others = copy.deepcopy(entries)  # What is left is under keys that are no parameters.
        if arranged is not live_groups:
            _log.warning("the state has the same parameters in another arrangement of groups, which is taken over")
        for live, group in zip(live_groups, groups, strict=False):  # The user may hold these very dicts.
            live.clear()
            live.update(group)
        live_groups[:] = live_groups[: len(groups)] + groups[len(live_groups) :]
        self.state.clear()
        for param, state in states.items():
            self._set_state(param, state)
        self.state.update(others)
        for rule in self.rules:
            rule.after_load()
        if self.stepper is not None:
            self.stepper._on_load()
        for hook in post_hooks:
            hook(self)

    def _restored_states(self, saved: list[Group], entries: dict[Any, Any]) -> dict[Tensor, State]:
        """Each parameter's state, taken out of `entries` and checked. The live groups must mirror the saved ones."""
        states = {}
        if any(entries.get(key) for group in saved for key in group["params"]):
            self._survey()
        for slot in self.slots():
            group = saved[slot.group_number]
            if entry := entries.pop(group["params"][slot.index_in_group], None):
                as_saved = {**slot.group, **self._late_defaults, **group, "params": slot.group["params"]}
                layout, user_keys = self.layout_of(slot, entry), group.get(saved_groups.USER_KEYS, ())
                saved_state.check_all_arrived(slot, layout, self.layout_of(slot._replace(group=as_saved), entry), entry)
                states[slot.param] = saved_state.restored_state(slot, layout, entry, group["format_version"], user_keys)
        return states

    def __getstate__(self) -> dict[str, Any]:
        own = {key: getattr(self, key) for key in ("_backend_choice", "_last_backend", "_reads_shapes")}
        return super().__getstate__() | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._constructed = True
        self._start_afresh()
        self._migrate_live_state()
        if sharded := [slot for slot in self.slots() if is_dtensor(slot.param) and self.state.get(slot.param)]:
            self._survey()
        for slot in sharded:
            self.state[slot.param] |= saved_state.cut_to_own_rows(slot, self.layout_of(slot), self.state[slot.param])
        self.defaults["format_version"] = saved_groups.FORMAT_VERSION


def unwrapped(optimizer: Any) -> Optimizer:
    """The optimizer inside Accelerate's and DeepSpeed's wrappers."""
    while hasattr(inner := getattr(optimizer, "optimizer", None), "param_groups"):
        optimizer = inner
    return optimizer
