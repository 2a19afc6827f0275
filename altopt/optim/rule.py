"""What a rule is: one way to update parameters. It holds no state of theirs, and does no arithmetic on tensors."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from altopt.kernels.plan import Plan
from altopt.kernels.random import Seed
from altopt.kernels.update import Move
from altopt.optim.options import NOT_OFFERED, Check, check_finite, check_flag, check_number, check_unset
from altopt.optim.shards import local
from altopt.optim.slots import WHAT_WORKS, Group, Location, Slot
from altopt.optim.state import Layout, State


class Operands(NamedTuple):
    """One parameter as a plan sees it. Tensors and numbers are placeholders, and of this process's part."""

    slot: Slot
    """The real parameter and group, for shapes and options."""
    name: str
    weight: Tensor
    grad: Any
    """It is None only for a frozen parameter that another one steps together with."""
    state: Mapping[str, Tensor]
    numbers: Mapping[str, Any]
    """The placeholders for the results of `Rule.numbers`."""
    seed: Seed
    """Its step is the number of this step, and its offset that of the weight's part."""

    @property
    def move(self) -> Move:
        return Move(self.numbers["lr"], self.numbers["keep"], bool(self.slot.group["stochastic_rounding"]))


class Rule:
    """A rule writes `layout` and `plan`. All else has a default."""

    options: Mapping[str, Check] = {
        "lr": check_finite,  # Schedulers can end a little below zero.
        "weight_decay": check_number,
        "stochastic_rounding": check_flag,
        "maximize": check_flag,
        **dict.fromkeys(NOT_OFFERED, check_unset),
    }
    """The group keys that it reads, each with its check."""
    scheduled: Sequence[str] = ("lr", "weight_decay", "maximize")
    """Options that reach a step through `numbers` alone. When any other changes, the step is planned again."""
    matching: Sequence[str] = ()
    """Options in which a checkpoint must agree with the optimizer."""
    kept: Sequence[str] = ()
    """Options that a checkpoint does not overwrite."""
    exclusive_state: Sequence[str] = ()
    """State keys that a parameter may have only if its layout names them."""
    elementwise = False
    """Whether it reads no shape, so that a parameter may be flattened, or split in any way."""

    def layout(self, slot: Slot) -> Layout:
        """A parameter's state. It is allocated, checked, saved, loaded and sharded from this."""
        raise NotImplementedError

    def plan(self, plan: Plan, parameters: Sequence[Operands]) -> None:
        """Add the operations of a step. Parameters that step together are neighbours, in their order."""
        raise NotImplementedError

    def numbers(self, group: Group, step: int) -> dict[str, float]:
        """All that a schedule or the count of steps may change. It is asked at every step."""
        return move_numbers(group)

    def takes(self, slot: Slot) -> bool:
        """A parameter goes to the first of its optimizer's rules that takes it."""
        return True

    def together(self, slot: Slot) -> Sequence[Location]:
        """The parameters that step with this one, itself included. They rest if one that trains has no gradient."""
        return (slot.location,)

    def check_group(self, group: Group) -> None:
        """This runs when a group is added or loaded, and before each step."""
        for key, check in self.options.items():
            if key in group:
                check(key, group[key])

    def adopt_group(self, group: Group, slots: Sequence[Slot]) -> None:
        """Complete a new group."""

    def after_load(self) -> None:
        """This runs when a state has been loaded, which may have arranged the groups in another way."""

    def check_parameters(self, optimizer: Optimizer) -> None:
        """This runs after construction, and after each group that is added later."""

    def survey(self, optimizer: Optimizer) -> Any:
        """Look over all groups, before `takes` or `together` is asked. When the result changes, so does the plan."""

    def check_tile(self, slot: Slot) -> None:
        """Refuse a parameter that is split otherwise than by its first dimension alone, unless the rule can follow."""
        if not self.elementwise:
            placements = getattr(slot.param, "placements", None)
            raise ValueError(f"{slot.name} is placed as {placements}, but its method needs Shard(0); {WHAT_WORKS}")

    def make_room(self, slot: Slot) -> None:
        """Give a narrow weight's pending update its shape, before a plan is written."""
        raise ValueError(
            f"{slot.name} is narrow, so only a group with a rank can train it; use altopt.prepare(model, lr), "
            "which makes the weights that it does not project float again"
        )

    def after_step(self, slots: list[Slot]) -> None:
        """This runs once the weights have moved, before any signal is handled. It must not fail."""

    def prepare(self, slots: list[Slot], states: list[State], backend: str, undo: ExitStack) -> list[Slot]:
        """Work before a step that no plan can hold, as it reads values on the host. `undo` runs if the step fails.

        It returns `slots`, or a new list with other gradients.
        """
        return slots

    def gradients(self, slots: list[Slot], states: Mapping[Tensor, State]) -> list[Slot]:
        """All slots that have a gradient, with those that only this rule can read made `condensed` plain tensors."""
        return slots

    def held(self, slot: Slot, state: State, total: Slot | None) -> Slot:
        """The sum of a window's gradients so far, when stepping during backward. A rule may keep it condensed."""
        return slot._replace(grad=local(slot.grad) if total is None else local(total.grad).add_(local(slot.grad)))

    def check_stepping_in_backward(self, groups: Sequence[Group], accumulates: bool) -> None:
        """Refuse `step_in_backward`, if the rule's options exclude it."""


def move_numbers(group: Group, ratio: float = 1.0, scale: float = 1.0) -> dict[str, float]:
    """`ratio` multiplies the rate, and `scale` multiplies it everywhere but in the decay."""
    lr = float(group["lr"]) * ratio
    return {"lr": lr * (-scale if group.get("maximize") else scale), "keep": 1 - lr * float(group["weight_decay"])}
