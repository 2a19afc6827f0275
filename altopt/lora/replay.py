"""Repeating the last step's jobs on new gradients, without building and checking each one again."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from altopt.kernels.jobs.lora import FactorRule, PairJob
from altopt.kernels.jobs.lora_table import RenewableTable
from altopt.lora.pairing import Groups, Place
from altopt.optim.slots import Slot

States = Mapping[Tensor, dict[str, Any]]


class Replay:
    """The jobs of one step, which used every one of its slots. It holds numbers and places, and no tensor."""

    def __init__(
        self,
        slots: Sequence[Slot],
        jobs: Sequence[PairJob],
        job_slots: Sequence[Slot],
        groups: Groups,
        states: States,
        moments: Sequence[str],
    ) -> None:
        """`job_slots` has two slots for each job; a tensor on its own is there twice."""
        numbers = {id(group): number for number, group in enumerate(groups)}
        indices = {slot.position: index for index, slot in enumerate(slots)}
        factors = {slot.position: slot for slot in job_slots}.values()
        trained = [slot for slot in factors if slot.grad is not None]
        self._moments = moments
        self._order = [indices[slot.position] for slot in trained]
        self._frozen = [Place(numbers[id(s.group)], s.index_in_group, s.position) for s in factors if s.grad is None]
        self._packed = [index for index, slot in enumerate(trained) if isinstance(states[slot.param]["step"], Tensor)]
        self.places = [Place(numbers[id(slot.group)], slot.index_in_group, slot.position) for slot in job_slots]
        """Those of `job_slots`."""
        used, self._rule_of_factor = np.unique([numbers[id(slot.group)] for slot in trained], return_inverse=True)
        self.group_numbers: list[int] = used.tolist()
        """The groups that `renew` needs a rule for."""
        params = [slot.param for slot in trained]
        self.table = RenewableTable(jobs, self._kept(params, [states[param] for param in params], groups))

    def renew(
        self, slots: Sequence[Slot], groups: Groups, states: States, rules: Sequence[FactorRule]
    ) -> tuple[list[Tensor], list[dict[str, Any]]] | None:
        """Prepare `table` for slots at the same positions; None if anything else has changed.

        Returns the weights that will move, and the states whose `step` is to be counted on the host.
        """
        trained = [slots[index] for index in self._order]
        params = [slot.param for slot in trained]
        found: list[Any] = list(map(states.get, params))
        if not all(found) or any(place.slot(groups).param.requires_grad for place in self._frozen):
            return None
        counted = [state for state in found if type(state["step"]) is int]
        if len(counted) + len(self._packed) != len(found):
            return None
        steps = [step + 1 if type(step := state["step"]) is int else 0 for state in found]
        kept, grads = self._kept(params, found, groups), [slot.grad for slot in trained]
        return (params, counted) if self.table.renew(kept, grads, steps, rules, self._rule_of_factor) else None

    def _kept(self, params: list[Tensor], states: Sequence[dict[str, Any]], groups: Groups) -> list[Tensor]:
        moments = [state[key] for key in self._moments for state in states]
        frozen = [place.slot(groups).param for place in self._frozen]
        return params + moments + frozen + [states[index]["step"] for index in self._packed]


class SlotsAt(Sequence[Slot]):
    """The slots at some places, made only when asked for: a warning seldom needs their names."""

    def __init__(self, places: Sequence[Place], groups: Groups) -> None:
        self._places, self._groups = places, groups

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: Any) -> Any:
        return self._places[index].slot(self._groups)
