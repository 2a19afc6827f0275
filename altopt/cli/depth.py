"""Tracing only a few of a model's blocks, so that a plan takes no longer for a deep model."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn


class _Replacement(nn.Module):
    """It shows the block's attributes, which some models' loops read."""

    def __init__(self, block: nn.Module, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.block, self.forward = block, forward

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name) if name == "block" else getattr(self.block, name)


class Shortcut:
    """Of the blocks of one kind, only the first and the last run, since the peak is in one of those two.

    Each of the others adds to `counter` what the last one that ran added, in the same direction.
    """

    def __init__(self, model: Any, counter: Any) -> None:
        lists = (module for module in model.modules() if isinstance(module, nn.ModuleList))
        blocks = max(lists, key=lambda each: sum(param.numel() for param in each.parameters()), default=nn.ModuleList())
        types = dict(enumerate(getattr(model.config.get_text_config(), "layer_types", None) or ()))
        self._kinds = [(types.get(n), *(p.shape for p in block.parameters())) for n, block in enumerate(blocks)]
        inner = range(1, len(blocks) - 1)  # The outermost two also hold what lies beside them, so they always run.
        first, last = ({self._kinds[number]: number for number in order} for order in (reversed(inner), inner))
        self._skipped = set(inner) - {*first.values(), *last.values()}
        self.twins = [blocks[last[self._kinds[number]]] for number in self._skipped]
        """For each block that is skipped, this has one that gets the same gradients."""
        self._counter, self._changes, self._extras = counter, dict[Any, Any](), dict[Any, Any]()
        self._running: tuple[int, int, int] | None = None
        for number, block in enumerate(list(blocks) if self._skipped else ()):
            blocks[number] = _Replacement(block, partial(self._forward, number, block))

    def _forward(self, number: int, block: nn.Module, hidden_states: Tensor, *others: Any, **keywords: Any) -> Any:
        self._enter(number)
        if number and hidden_states.requires_grad:
            hidden_states.register_hook(lambda _: self._enter(number - 1))
        if number in self._skipped:
            output, extras = hidden_states.view_as(hidden_states), self._extras[self._kinds[number]]
            return output if extras is None else (output, *[None] * extras)
        output = block(hidden_states, *others, **keywords)
        self._extras[self._kinds[number]] = None if isinstance(output, Tensor) else len(output) - 1
        return output

    def _enter(self, number: int) -> None:
        """A forward or backward pass has left one block, and reaches this one."""
        counter = self._counter
        if self._running:
            left, alive, freed = self._running
            self._changes[self._kinds[left]] = counter.alive - alive, counter.freed_in_heap - freed
        self._running = None if number in self._skipped else (number, counter.alive, counter.freed_in_heap)
        if number in self._skipped:
            alive, freed = self._changes[self._kinds[number]]
            counter.alive, counter.freed_in_heap = counter.alive + alive, counter.freed_in_heap + freed
