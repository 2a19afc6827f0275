"""What the four LoRA optimizers share: finding the pairs, and turning them into kernel jobs."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from altopt.kernels.backends import Backend
from altopt.kernels.lora.spec import Factor, FactorRule, PairJob, PairShape
from altopt.kernels.update import StepNumbers
from altopt.kernels.lora.spec import step_pairs
from altopt.lora import pairing
from altopt.lora.gathering import step_gathered
from altopt.lora.pairing import Pair
from altopt.optim.base import KernelOptimizer
from altopt.optim.options import check_flag, check_integer, check_number
from altopt.optim.shards import local, own_elements, shard_of
from altopt.optim.slots import Field, Layout, Slot

_LONE = PairShape(rank=1)
_FROZEN = FactorRule(0.0, 0.0, 0.0, 0.0, 1.0, False, False)


class AdapterOptimizer(KernelOptimizer):
    """Steps without preconditioning. Of the pairs it knows only packed experts, so that idle ones rest."""

    _optional_keys = ("lr_ratio", "packed", "precondition")
    _kept_keys: ClassVar[tuple[str, ...]] = ("packed", "precondition")
    _moments: ClassVar[tuple[str, ...]] = ()
    """The state keys of the two moments, if there are any."""

    _constructed = False
    _found: tuple[Any, dict[int, Pair]] | None = None

    def __init__(self, params: ParamsT, defaults: dict[str, Any], backend: str) -> None:
        super().__init__(params, defaults, backend)
        self._constructed = True
        self._check_pairs()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_constructed": True}

    def _find_pairs(self) -> list[Pair]:
        return pairing.packed_pairs(self.param_groups)

    def _check_pairs(self) -> None:
        self._pairs()

    def _pairing_depends_on(self) -> list[Any]:
        return [len(group["params"]) for group in self.param_groups]

    def _pairs(self) -> dict[int, Pair]:
        """The pair that each factor is in, by the factor's position."""
        inputs = self._pairing_depends_on()
        if self._found is None or self._found[0] != inputs:
            self._found = inputs, {place.position: pair for pair in self._find_pairs() for place in (pair.a, pair.b)}
        return self._found[1]

    def _stepped_together(self) -> list[tuple[int, ...]]:
        pairs = self._pairs()
        units: list[tuple[int, ...]] = []
        for slot in self._slots():
            pair = pairs.get(slot.position)
            if pair is None or not all(place.slot(self.param_groups).param.requires_grad for place in (pair.a, pair.b)):
                units.append((slot.position,))
            elif slot.position == pair.a.position:
                units.append((pair.a.position, pair.b.position))
        return units

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        if "lr_ratio" in group:
            check_number("lr_ratio", group["lr_ratio"])
        check_flag("precondition", group.get("precondition", True))

    def _adopt_group(self, group: dict[str, Any]) -> None:
        super()._adopt_group(group)
        if "param_names" in group and len(group["param_names"]) != len(group["params"]):
            raise ValueError(f"a group has {len(group['params'])} params and {len(group['param_names'])} param_names")
        if "packed" in group and not (isinstance(group["packed"], dict) and "param_names" in group):
            raise ValueError("'packed' maps the names of A factors to their numbers of experts, in a named group")
        for name, experts in group.get("packed", {}).items():
            check_integer(f"packed[{name!r}]", experts, 1)
        if self._constructed:  # Until then, a partner may be in a group that is yet to come.
            self._check_pairs()

    def _layout(self, slot: Slot) -> Layout:
        pair = self._pairs().get(slot.position)
        step = Field((pair.shape.experts,), torch.int64) if pair and pair.shape.experts > 1 else 0
        return {"step": step, **dict.fromkeys(self._moments, Field(tuple(slot.param.shape), split=True))}

    def _rule(self, group: dict[str, Any]) -> FactorRule:
        lr = float(group["lr"]) * float(group.get("lr_ratio", 1.0))
        keep = 1 - lr * float(group["weight_decay"])
        return FactorRule(0.0, 0.0, 0.0, lr, keep, False, bool(group["stochastic_rounding"]))

    def _preconditioning(self, group: dict[str, Any]) -> tuple[float | None, bool]:
        """A job's `damping` and `simultaneous`, for the pairs in this group."""
        return None, True

    def _step_numbers(self, slot: Slot, step: int) -> StepNumbers:
        rule = self._rule(slot.group)
        return StepNumbers(step, rule.beta1, rule.beta2, rule.eps, 1.0, rule.lr, rule.keep)

    def _options(self, groups: Sequence[dict[str, Any]]) -> list[Any]:
        return super()._options(groups) + self._pairing_depends_on()

    def _partners(self, slots: Sequence[Slot]) -> list[Tensor]:
        pairs, present = self._pairs(), {slot.position for slot in slots}
        if present.issuperset(pairs):
            return []
        places = [place for slot in slots for place in pairs.get(slot.position, ())[:2]]
        return [place.slot(self.param_groups).param for place in places if place.position not in present]

    def _update(self, slots: Sequence[Slot], backend: Backend) -> None:
        pairs, lone = self._complete_pairs(slots)
        groups = {id(slot.group): slot.group for slot in slots}
        rules = {key: self._rule(group) for key, group in groups.items()}
        ways = {key: self._preconditioning(group) for key, group in groups.items()}
        copies: list[tuple[Tensor, Tensor]] = []
        counted: list[dict[str, Any]] = []

        def factor(slot: Slot, offset: int = 0) -> Factor:
            weight, grad, group, position = slot[:4]
            if type(weight) is not torch.nn.Parameter:
                weight, grad = local(weight), grad if grad is None else local(grad)
            if not weight.is_contiguous():
                strided, weight = weight, weight.contiguous()
                copies.extend([] if grad is None else [(strided, weight)])
            if grad is None:
                return Factor(weight, None, None, None, 0, position, offset, _FROZEN)
            state = self._state(slot)
            step = state["step"]
            if not isinstance(step, Tensor):
                step += 1
                counted.append(state)
            m, v = state.get("exp_avg"), state.get("exp_avg_sq")
            return Factor(weight, grad.contiguous(), m, v, step, position, offset, rules[id(group)])

        jobs, sharded = [], []
        job_slots: list[Slot] = []
        for pair, a, b in pairs:
            way = ways[id((b if a.grad is None else a).group)]
            if b.group is not a.group and b.grad is not None and ways[id(b.group)] != way:
                raise ValueError(f"{a.name} and its partner, {b.name}, differ in optimizer_reg or simultaneous")
            job = PairJob(factor(a), factor(b), pair.shape, *way)
            if shard_of(a.param) or shard_of(b.param):
                sharded.append((job, a, b))
            else:
                jobs.append(job)
                job_slots += (a, b)
        for slot in lone:
            offset = own_elements(shard_of(slot.param), slot.param.shape).start
            jobs.append(PairJob(factor(slot, offset), None, _LONE, None, True))
            job_slots += (slot, slot)
        if jobs:
            self._skips.add(step_pairs(backend, jobs), job_slots)
        step_gathered(backend, sharded, self._skips)
        for strided, stepped in copies:
            strided.copy_(stepped)
        for state in counted:
            state["step"] += 1

    def _complete_pairs(self, slots: Sequence[Slot]) -> tuple[list[tuple[Pair, Slot, Slot]], list[Slot]]:
        """The pairs in which every trainable factor has a gradient, and the parameters that are in no pair."""
        pairs, by_position = self._pairs(), {slot.position: slot for slot in slots}
        complete, lone = [], []
        for slot in slots:
            pair = pairs.get(slot.position)
            if pair is None:
                lone.append(slot)
                continue
            a, b = by_position.get(pair.a.position), by_position.get(pair.b.position)
            if a and b:
                if slot is a:
                    complete.append((pair, a, b))
                continue
            partner = (pair.b if a else pair.a).slot(self.param_groups)
            if partner.param.device != slot.param.device:
                raise ValueError(f"{slot.name} and its partner, {partner.name}, are on different devices")
            if not partner.param.requires_grad:
                self._check_slot(partner)
                complete.append((pair, a or partner, b or partner))
        return complete, lone
