"""The plans of one step, and what they were derived from. While that stays the same, later steps run them again."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from altopt import _compat
from altopt.kernels.backends import select_backend
from altopt.kernels.operands import ALIGNMENT
from altopt.kernels.plan import Plan
from altopt.kernels.random import Seed
from altopt.kernels.tensors import PLAIN_TYPES
from altopt.optim.interrupts import signals_deferred
from altopt.optim.nonfinite import SkipWatch
from altopt.optim.rule import Operands, Rule
from altopt.optim.shards import is_dtensor, local, own_elements, part_of
from altopt.optim.shared_memory import have_an_element_in_common, sharing_memory
from altopt.optim.slots import Group, Slot
from altopt.optim.state import Count, Layout, State, fields_of


class Unit(NamedTuple):
    """Parameters that step together."""

    rule: Rule
    slots: list[Slot]

    @property
    def stepped(self) -> list[Slot]:
        """None at all if one that trains has no gradient."""
        rests = any(slot.grad is None and slot.param.requires_grad for slot in self.slots)
        return [] if rests else [slot for slot in self.slots if slot.grad is not None]


class Inputs(NamedTuple):
    """What a run is given. The parameters are those with gradients, then the others of their units."""

    params: list[Tensor]
    states: list[State]
    tensors: list[Any]
    """This process's part of the parameters, of the state's tensors, and of the gradients, in that order."""
    placements: list[Any]
    addresses: list[int]


class _Keys(list[tuple[int, str]]):
    """Entries of the state: the index of a parameter among the inputs, and a key."""

    @functools.cached_property
    def _columns(self) -> tuple[list[int], list[str]]:
        return [index for index, _ in self], [key for _, key in self]

    def of(self, states: list[State]) -> list[Any]:
        """None for one that is missing."""
        return list(map(dict.get, map(states.__getitem__, self._columns[0]), self._columns[1]))


class PlannedStep:
    """It holds no tensor. Each step goes through its tensors a few times, so those loops are written for speed."""

    def __init__(
        self,
        optimizer: Optimizer,
        slots: Sequence[Slot],
        options: Any,
        units: Sequence[Unit],
        layouts: Mapping[int, Layout],
        backend: str,
    ) -> None:
        """`layouts` are by position, for the parameters that step. Their state must be settled."""
        others = [slot for unit in units for slot in unit.slots if slot.grad is None]
        self._others, self._backend = [slot.location for slot in others], backend
        self._index = {slot.position: index for index, slot in enumerate([*slots, *others])}
        by_index = {self._index[position]: layout for position, layout in layouts.items()}
        self._fields = _Keys((index, key) for index, layout in by_index.items() for key in fields_of(layout))
        counts = [(index, *item) for index, each in by_index.items() for item in each.items() if type(item[1]) is Count]
        self._counts = _Keys((index, key) for index, key, _ in counts)
        self._advancing = [(index, key) for index, key, count in counts if isinstance(count, Count) and count.advances]
        self._stepped: dict[Rule, list[int]] = {}
        for unit in units:
            self._stepped.setdefault(unit.rule, []).extend(self._index[slot.position] for slot in unit.stepped)

        inputs = self.inputs(optimizer, slots)
        self._guard = _compat.layout_guard(inputs.tensors)
        self._signature, self._memory = (_where(slots), options), _memory(inputs, len(slots))
        self._next_counts = self._counts.of(inputs.states)
        self._plans = self._write_plans([*slots, *others], [unit for unit in units if unit.stepped], inputs)

    def inputs(self, optimizer: Optimizer, slots: Sequence[Slot]) -> Inputs:
        inputs = self._gather(optimizer, slots)
        inputs.addresses.extend(map(Tensor.data_ptr, inputs.tensors))
        return inputs

    def inputs_if_it_fits(self, optimizer: Optimizer, slots: Sequence[Slot], options: Any) -> Inputs | None:
        """Steps that agree in all that this compares pass the same checks, and would be planned alike."""
        if (_where(slots), options) != self._signature:
            return None
        inputs = self._gather(optimizer, slots)
        counts = self._counts.of(inputs.states)
        if not {int}.issuperset(map(type, counts)) or counts != self._next_counts or not self._guard(*inputs.tensors):
            return None
        inputs.addresses.extend(map(Tensor.data_ptr, inputs.tensors))
        return inputs if _memory(inputs, len(slots)) == self._memory else None

    def prepare(self, slots: Sequence[Slot], inputs: Inputs, undo: ExitStack) -> Sequence[Slot]:
        """Let the rules prepare. Returns `slots`, unless they give other gradients."""
        for rule, indices in self._stepped.items():
            own = [slots[index] for index in indices]
            if (prepared := rule.prepare(own, [inputs.states[i] for i in indices], self._backend, undo)) is not own:
                replaced = {slot.position: slot for slot in prepared}
                slots = [replaced.get(slot.position, slot) for slot in slots]
        return slots

    def run(self, groups: Sequence[Group], inputs: Inputs, undo: ExitStack, skips: SkipWatch) -> str:
        """Take the memory, then move the weights and count the step as one act. Returns the backend's name."""
        states, numbers = inputs.states, list[float]()
        for rule, group_number, count in self._schedules:
            step = states[count[0]][count[1]] + 1 if count else 1
            numbers += step, *rule.numbers(groups[group_number], step).values()
        runs = [plan.bind(inputs.tensors, numbers, inputs.addresses) for plan in self._plans]
        with signals_deferred():
            undo.pop_all()
            try:
                for run in runs:
                    run.execute()
            except Exception as error:
                error.add_note("altopt's step failed after it had begun, so some weights and moments may have moved.")
                raise
            for index, key in self._advancing:
                states[index][key] += 1
            self._next_counts = self._counts.of(states)
            moved = list(itertools.chain.from_iterable(self._stepped.values()))
            for tensors in (inputs.tensors, inputs.params) if inputs.placements else (inputs.params,):
                torch.autograd.graph.increment_version(list(map(tensors.__getitem__, moved)))
            for plan, run in zip(self._plans, runs, strict=True):
                skips.add(run.flags, plan.flag_names)
        return select_backend(self._backend, inputs.params[0].device).name

    def _gather(self, optimizer: Optimizer, slots: Sequence[Slot]) -> Inputs:
        groups = optimizer.param_groups
        params = [slot[0] for slot in slots] + [groups[number]["params"][index] for _, number, index in self._others]
        states = list(map(optimizer.state.get, params, itertools.repeat({})))
        tensors = params + self._fields.of(states) + [slot[1] for slot in slots]
        if set(map(type, tensors)).issubset(PLAIN_TYPES):
            return Inputs(params, states, tensors, [], [])
        sharded: list[Any] = list(filter(is_dtensor, tensors))
        placements = [(each.placements, each.shape, each.device_mesh) for each in sharded]
        return Inputs(params, states, list(map(local, tensors)), placements, [])

    def _write_plans(self, slots: Sequence[Slot], units: Sequence[Unit], inputs: Inputs) -> list[Plan]:
        """One for each device. A unit that shares memory with another gets launches of its own, in its turn."""
        names = [slot.name for slot in slots]
        owners = names + [f"the {key} of {names[index]}" for index, key in self._fields]
        shared = sharing_memory(inputs.tensors[: len(owners)], owners, len(slots))
        batches: dict[torch.device, dict[tuple[Rule, int], list[Slot]]] = {}
        for rule, members in units:
            clusters = [inputs.tensors[index] for slot in members if (index := self._index[slot.position]) in shared]
            devices = {slot.param.device for slot in members}
            if len(devices) > 1 or any(
                itertools.starmap(have_an_element_in_common, itertools.combinations(clusters, 2))
            ):
                fault = "are on different devices" if len(devices) > 1 else "share memory"
                raise ValueError(f"{' and '.join(slot.name for slot in members)} step together, but {fault}")
            turn = members[0].position if clusters else -1
            batches.setdefault(devices.pop(), {}).setdefault((rule, turn), []).extend(members)

        # Parameters of one rule, group and count have the same numbers.
        counts, schedules, schedule_of = dict(reversed(self._advancing)), dict[Any, Any](), {}
        for rule, indices in self._stepped.items():
            for index in indices:
                count = (index, counts[index]) if index in counts else None
                schedule_of[index] = key = rule, slots[index].group_number, count and inputs.states[index][count[1]]
                schedules.setdefault(key, (rule, slots[index].group_number, count))
        self._schedules = list(schedules.values())
        groups = {slot.group_number: slot.group for slot in slots}

        plans = []
        for device, own in batches.items():
            size = sum(slot.param.numel() * slot.param.element_size() for members in own.values() for slot in members)
            plans.append(plan := Plan(select_backend(self._backend, device), device, size))
            operands = [plan.operand(tensor) for tensor in inputs.tensors]
            numbers = {
                key: {name: plan.number() for name in ("step", *rule.numbers(groups[number], 1))}
                for key, (rule, number, _) in schedules.items()
            }
            states: list[State] = [{} for _ in slots]
            for (index, name), operand in zip(self._fields, operands[len(slots) :], strict=False):
                states[index][name] = operand
            for (rule, _), members in sorted(own.items(), key=lambda item: item[0][1]):
                parameters = []
                for slot in members:
                    index = self._index[slot.position]
                    grad = None if slot.grad is None else operands[len(owners) + index]
                    given = numbers[schedule_of[index]] if index in schedule_of else {"step": 0}
                    offset = own_elements(part_of(slot.param), slot.param.shape).start
                    seed = Seed(slot.position, given["step"], offset)
                    parameters.append(Operands(slot, names[index], operands[index], grad, states[index], given, seed))
                with plan.scope():
                    rule.plan(plan, parameters)
        return plans


def _where(slots: Sequence[Slot]) -> list[tuple[Any, ...]]:
    return list(zip(*slots, strict=True))[3:]


def _memory(inputs: Inputs, gradients: int) -> tuple[Any, ...]:
    """Weights and state must stay where they are, which keeps known what overlaps. Gradients keep their alignment."""
    alignments = [address % ALIGNMENT if address else None for address in inputs.addresses[-gradients:]]
    marks = list(map(len, map(vars, inputs.params)))  # FSDP1 and ZeRO mark the parameters that they take over.
    return inputs.addresses[:-gradients], alignments, inputs.placements, marks, list(map(len, inputs.states))
