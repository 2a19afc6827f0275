"""The plans of one step, and what they were derived from. While that stays the same, later steps run them again.

A plan may cover parameters that have no gradient in some steps. Their units then *rest*: a run leaves their work out.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from altopt import _compat
from altopt.kernels.backends import select_backend
from altopt.kernels.operands import ALIGNMENT
from altopt.kernels.plan import Plan
from altopt.kernels.random import Seed
from altopt.optim.interrupts import signals_deferred
from altopt.optim.nonfinite import SkipWatch
from altopt.optim.rule import Operands, Rule
from altopt.optim.shards import is_dtensor, local, own_elements, part_of
from altopt.optim.shared_memory import have_an_element_in_common, sharing_memory
from altopt.optim.slots import Slot, moved_part
from altopt.optim.state import Count, Layout, State, fields_of


class Unit(NamedTuple):
    """Parameters that step together."""

    rule: Rule
    slots: list[Slot]

    @property
    def stepped(self) -> list[Slot]:
        """Its slots that move. There are none if one that trains has no gradient."""
        rests = any(slot.grad is None and slot.param.requires_grad for slot in self.slots)
        return [] if rests else [slot for slot in self.slots if slot.grad is not None]


class GradientForm(NamedTuple):
    """All that a plan assumes of a gradient."""

    fits: Callable[[Tensor], bool]
    condensed: bool
    alignment: int | None
    layout: tuple[torch.dtype, Sequence[int], Sequence[int]]

    @staticmethod
    def of(grad: Tensor, condensed: bool) -> "GradientForm":
        (alignment,) = _alignments([grad.data_ptr()])
        return GradientForm(_compat.layout_guard([grad]), condensed, alignment, (grad.dtype, grad.shape, grad.stride()))


class Inputs(NamedTuple):
    """What a run is given. The parameters are those of the slots, then the others of their units."""

    slots: Sequence[Slot]
    params: list[Tensor]
    states: list[State]
    tensors: list[Any]
    """This process's part of the parameters, of the state's tensors, and of the gradients, in that order."""
    addresses: np.ndarray
    resting: list[bool]
    """It has a flag for each tensor, or is empty if none rests."""


class PlannedStep:
    """It holds no tensor. Each step goes through its tensors a few times, so those loops are written for speed."""

    def __init__(
        self,
        optimizer: Optimizer,
        slots: Sequence[Slot],
        options: Any,
        units: Sequence[Unit],
        layouts: Mapping[int, Layout],
        forms: Sequence[GradientForm],
        backend: str,
    ) -> None:
        """`layouts` are by position, for the parameters that step, whose state must be settled. `forms` are by slot."""
        every = [*slots, *(slot for unit in units for slot in unit.slots if slot.grad is None)]
        self._others, self._backend = [slot.location for slot in every[len(slots) :]], backend
        self._index = {slot.position: index for index, slot in enumerate(every)}
        self._names, self._is_sharded = [slot.name for slot in every], any(is_dtensor(slot.param) for slot in every)
        self._is_plain = all(moved_part(slot.param) is slot.param for slot in every)
        by_index = {self._index[position]: layout for position, layout in layouts.items()}
        self._fields = [(index, key) for index, layout in by_index.items() for key in fields_of(layout)]
        counts = [(index, *item) for index, each in by_index.items() for item in each.items() if type(item[1]) is Count]
        self._counts = [(index, key) for index, key, _ in counts]
        self._advancing = [(index, key) for index, key, count in counts if isinstance(count, Count) and count.advances]
        self._stepped: dict[Rule, list[int]] = {}
        for unit in units:
            self._stepped.setdefault(unit.rule, []).extend(self._index[slot.position] for slot in unit.stepped)
        unit_of = {slot.position: number for number, unit in enumerate(units) for slot in unit.slots}
        owners = [*every, *(every[index] for index, _ in self._fields), *slots]
        self._unit_of_tensor = np.array([unit_of[slot.position] for slot in owners])

        params, _, _, positions, group_numbers, *_ = zip(*slots, strict=True)
        self._signature, self._forms = (positions, group_numbers, options), list(zip(*forms, strict=True))[:3]
        _, _, lasting, self._marks = self._gather(optimizer, params)
        self._guard, self._addresses = _compat.layout_guard(lasting), list(map(Tensor.data_ptr, lasting))
        self._address_array = np.array(self._addresses, np.int64)
        self._scheduled_counts: list[int] | None = None
        self._plans = self._write_plans(every, [unit for unit in units if unit.stepped], lasting, forms)

    @functools.cached_property
    def lets_units_rest(self) -> bool:
        """Units cannot rest singly if one call works on several, as the `reference` backend's calls do."""
        return all(len(set(self._unit_of_tensor[each])) < 2 for plan in self._plans for each in plan.inseparable)

    def inputs_if_it_fits(self, optimizer: Optimizer, slots: Sequence[Slot], options: Any) -> Inputs | None:
        """Steps that agree in all that this compares pass the same checks, and would be planned alike."""
        own, grads, _, positions, group_numbers, _, condensed = zip(*slots, strict=True)
        if (positions, group_numbers, options) != self._signature:
            return None
        try:
            params, states, lasting, marks = self._gather(optimizer, own)
            counts = [states[index][key] for index, key in self._counts]
        except KeyError:
            return None
        # Weights and state must stay where they are, which keeps known what overlaps.
        if marks != self._marks or not self._guard(*lasting) or list(map(Tensor.data_ptr, lasting)) != self._addresses:
            return None
        grads = tuple(map(local, grads)) if self._is_sharded else grads
        columns, resting = [grads, condensed, *self._forms], []
        if not all(present := [grad is not None for grad in grads]):
            columns = [tuple(itertools.compress(column, present)) for column in columns]
            resting = np.isin(self._unit_of_tensor, self._unit_of_tensor[: len(slots)][~np.array(present)]).tolist()
        given, are_condensed, guards, were_condensed, alignments = columns
        if are_condensed != were_condensed or not all(map(operator.call, guards, given)):
            return None
        pointers = list(map(Tensor.data_ptr, given))
        if _alignments(pointers) != alignments or not self._schedule(counts, states):
            return None
        pointers = [0 if grad is None else grad.data_ptr() for grad in grads] if resting else pointers
        addresses = np.concatenate([self._address_array, pointers])
        return Inputs(slots, params, states, [*lasting, *grads], addresses, resting)

    def prepare(self, inputs: Inputs, undo: ExitStack) -> Sequence[Slot]:
        """Let the rules prepare. Returns the inputs' slots, unless the rules give other gradients."""
        slots = inputs.slots
        for rule, indices in self._moving(inputs).items():
            own = [slots[index] for index in indices]
            if (prepared := rule.prepare(own, [inputs.states[i] for i in indices], self._backend, undo)) is not own:
                replaced = {slot.position: slot for slot in prepared}
                slots = [replaced.get(slot.position, slot) for slot in slots]
        return slots

    def run(self, inputs: Inputs, undo: ExitStack, skips: SkipWatch) -> str:
        """Take the memory, then move the weights and count the step as one act. Returns the backend's name."""
        slots, params, states, tensors, addresses, resting = inputs
        numbers = list[float]()
        for rule, index, key in self._schedules:
            step = states[index].get(key, 0) + 1
            numbers += step, *rule.numbers(slots[index].group, step).values()
        runs = [plan.bind(tensors, np.array(numbers)[self._places], addresses, resting) for plan in self._plans]
        moved = list(itertools.chain.from_iterable((moving := self._moving(inputs)).values()))
        with signals_deferred():
            undo.pop_all()
            try:
                for run in runs:
                    run.execute()
            except Exception as error:
                error.add_note("altopt's step failed after it had begun, so some weights and moments may have moved.")
                raise
            for rule, indices in moving.items():
                rule.after_step([slots[index] for index in indices])
            for index, key in [at for at in self._advancing if not resting[at[0]]] if resting else self._advancing:
                states[index][key] += 1
            self._scheduled_counts = None if resting else [states[index][key] for index, key in self._counts]
            for each in (tensors, params) if self._is_sharded else (params,):
                torch.autograd.graph.increment_version([each[index] for index in moved])
            for plan, run in zip(self._plans, runs, strict=True):
                skips.add(run.flags, plan.flag_names, set(itertools.compress(self._names, resting)))
        return select_backend(self._backend, params[moved[0] if moved else 0].device).name

    def _moving(self, inputs: Inputs) -> dict[Rule, list[int]]:
        if not (resting := inputs.resting):
            return self._stepped
        return {rule: [index for index in indices if not resting[index]] for rule, indices in self._stepped.items()}

    def _gather(self, optimizer: Optimizer, own: Sequence[Tensor]) -> tuple[list[Tensor], list[State], list[Any], Any]:
        """The parameters, their states, the local tensors of both, and what else must not change about them."""
        groups = optimizer.param_groups
        params = [*own, *(groups[number]["params"][index] for _, number, index in self._others)]
        states = list(map(optimizer.state.get, params, itertools.repeat({})))
        tensors: list[Any] = params + [states[index][key] for index, key in self._fields]
        # FSDP1 and ZeRO add attributes to the parameters that they take over.
        marks: list[Any] = [*map(len, map(vars, params)), *map(len, states)]
        if self._is_sharded:
            marks += [(each.placements, each.shape, each.device_mesh) for each in tensors if is_dtensor(each)]
        return params, states, tensors if self._is_plain else list(map(moved_part, tensors)), marks

    def _schedule(self, counts: list[Any], states: list[State]) -> bool:
        """Find the parameters of one rule, group and count, which share their numbers. False if a count is bad."""
        if not {int}.issuperset(map(type, counts)):
            return False
        if counts != self._scheduled_counts:
            if not all(0 <= count < 2**53 for count in counts):
                return False
            self._scheduled_counts, self._schedules, spans, places, size = counts, [], {}, list[int](), 0
            for rule, group_number, index, key, width in self._numbered:
                if (alike := (rule, group_number, states[index].get(key))) not in spans:
                    spans[alike], size = range(size, size + width), size + width
                    self._schedules.append((rule, index, key))
                places += spans[alike]
            self._places = np.array(places, np.int64)
            """Where each of the plans' numbers is among those that the schedules give."""
        return True

    def _batches(self, units: Sequence[Unit], tensors: list[Tensor]) -> dict[torch.device, dict[Any, list[Slot]]]:
        """Sort the slots by device, turn and rule. A unit that shares memory with another gets a turn of its own."""
        names = self._names + [f"the {key} of {self._names[index]}" for index, key in self._fields]
        shared = sharing_memory(tensors, names, len(self._names))
        batches: dict[torch.device, dict[Any, list[Slot]]] = {}
        for rule, members in units:
            clusters = [tensors[index] for slot in members if (index := self._index[slot.position]) in shared]
            devices = {slot.param.device for slot in members}
            if len(devices) > 1 or any(have_an_element_in_common(*two) for two in itertools.combinations(clusters, 2)):
                fault = "are on different devices" if len(devices) > 1 else "share memory"
                raise ValueError(f"{' and '.join(slot.name for slot in members)} step together, but {fault}")
            turn = members[0].position if clusters else -1
            batches.setdefault(devices.pop(), {}).setdefault((turn, rule), []).extend(members)
        return batches

    def _write_plans(
        self, slots: Sequence[Slot], units: Sequence[Unit], tensors: list[Tensor], forms: Sequence[GradientForm]
    ) -> list[Plan]:
        """Write a plan for each device. Each parameter has numbers of its own, since counts may drift apart."""
        rules, counts = {i: rule for rule, own in self._stepped.items() for i in own}, dict(reversed(self._advancing))
        kinds = {i: {"step": int} | dict.fromkeys(rule.numbers(slots[i].group, 1), float) for i, rule in rules.items()}
        self._numbered = [(rules[i], slots[i].group_number, i, counts.get(i, ""), len(kinds[i])) for i in rules]
        plans = []
        for device, own in self._batches(units, tensors).items():
            size = sum(slot.param.numel() * slot.param.element_size() for members in own.values() for slot in members)
            plans.append(plan := Plan(select_backend(self._backend, device), device, size))
            operands = [plan.operand(tensor) for tensor in tensors]
            grads = [plan.operand_like(*form.layout, form.alignment or 0) for form in forms]
            numbers = {i: {name: plan.number(kind) for name, kind in each.items()} for i, each in kinds.items()}
            states: list[State] = [{} for _ in slots]
            for (index, name), operand in zip(self._fields, operands[len(slots) :], strict=True):
                states[index][name] = operand
            for (_, rule), members in sorted(own.items(), key=lambda item: item[0][0]):
                parameters = []
                for slot in members:
                    at = self._index[slot.position]
                    grad, given = None if slot.grad is None else grads[at], numbers.get(at, {"step": 0})
                    seed = Seed(slot.position, given["step"], own_elements(part_of(slot.param), slot.param.shape).start)
                    parameters.append(Operands(slot, self._names[at], operands[at], grad, states[at], given, seed))
                with plan.scope():
                    rule.plan(plan, parameters)
        return plans


def _alignments(addresses: Sequence[int]) -> tuple[int | None, ...]:
    return tuple([address % ALIGNMENT if address else None for address in addresses])
