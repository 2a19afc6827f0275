"""Gradients summed over the micro-batches of a window, each in the cheapest form that its step allows."""

from torch import Tensor

from altopt.optim.optimizer import RuleOptimizer
from altopt.optim.shards import local
from altopt.optim.slots import Slot, check_slot, with_gradient_in_place


class HeldGradients:
    def __init__(self, optimizer: RuleOptimizer) -> None:
        self._optimizer = optimizer
        self._sums: dict[int, tuple[Tensor, bool]] = {}
        """By position: the sum so far, and whether it is low-rank."""

    def __contains__(self, position: int) -> bool:
        return position in self._sums

    def __bool__(self) -> bool:
        return bool(self._sums)

    def hold(self, slot: Slot) -> None:
        """Add the slot's gradient to its sum, and free it."""
        check_slot(slot := with_gradient_in_place(slot))
        total, low_rank = self._sums.get(slot.position, (None, True))
        rule, state = self._optimizer._rule_of(slot), self._optimizer.state.get(slot.param, {})
        part = rule.low_rank_gradient(slot, state, self._optimizer._backend_choice) if low_rank else None
        if part is None and total is not None and low_rank:
            raise RuntimeError(f"the projection of {slot.name} changed in the middle of an accumulation window")
        low_rank = part is not None
        if part is None:
            part = local(slot.grad)
            if rule.projects:  # The window ends in a refresh, which needs the whole gradient.
                part = part.cpu()
        self._sums[slot.position] = (part if total is None else total.add_(part), low_rank)
        slot.param.grad = None

    def release(self, slot: Slot) -> Slot:
        """The slot with the window's gradient, its own included. Neither is kept any longer."""
        total, low_rank = self._sums.get(slot.position, (None, False))
        if total is not None and low_rank and slot.grad is not None:
            self.hold(slot)
        elif total is not None:
            total = total.to(slot.param.device)
            total = total if slot.grad is None else total.add_(local(with_gradient_in_place(slot).grad))
        self._sums.pop(slot.position, None)
        slot.param.grad = None
        return slot if total is None else slot._replace(grad=total, low_rank=low_rank)
