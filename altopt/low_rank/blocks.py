"""Opening split weights as the backward pass enters their FSDP2 module, and settling them as it leaves.

FSDP2 gathers and reduces at the same points, so every process comes to them in one order.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from altopt import _compat
from altopt.low_rank.exchange import Weight, open_all


class _Call:
    """One call of a module, as the backward pass comes through it."""

    def __init__(self, weights: list[Weight], is_the_models: bool) -> None:
        self.weights, self.is_the_models, self.was_left = weights, is_the_models, False


class Blocks:
    """A split weight belongs to the innermost FSDP2 module that it is in, and a tied one to the whole model.

    The model's own weights are open for all of a pass. It holds no module.
    """

    def __init__(
        self,
        model: nn.Module,
        weights: Sequence[Weight],
        meet: Callable[[], None],
        settle: Callable[[Sequence[Weight]], None],
    ) -> None:
        self._weights, self._meet, self._settle, self._root = weights, meet, settle, id(model)
        blocks = model, *sharded_modules_in(model)
        homes = {module: id(block) for block in blocks for module in block.modules()}
        self._split: dict[int, list[Weight]] = {id(block): [] for block in blocks}
        self._lent: dict[int, list[Weight]] = {id(block): [] for block in blocks}
        for weight in weights:
            for home in dict.fromkeys(homes[owner()] for owner, _ in weight.owners):
                self._lent[home].append(weight)
            self._split[self._root if weight.is_tied else home] += [weight] * weight.is_split
        self._running, self._entered, self._settled = dict[int, _Call](), list[_Call](), set[int]()

    def before_forward(self, module: nn.Module, inputs: Any) -> None:
        call = self._running[id(module)] = _Call(self._split[id(module)], id(module) == self._root)
        on_gradients(inputs, partial(self._leave, call))
        for weight in self._lent[id(module)]:
            weight.watch_what_is_lent()
        # The fused head projects its gradient in the forward pass.
        if call.is_the_models and not _compat.backward_is_running():
            for weight in call.weights:
                weight.near = None
            open_all(call.weights)

    def after_forward(self, module: nn.Module, outputs: Any) -> None:
        if call := self._running.pop(id(module), None):
            on_gradients(outputs, partial(self._enter, call))

    def begin_pass(self) -> None:
        """A pass that raised has left some weights open."""
        self._entered, self._settled = [], set()
        stay_open = {weight.number for weight in self._split[self._root] if not weight.needs_basis}
        for weight in self._weights:
            weight.partial, weight.near = None, weight.near if weight.number in stay_open else None
        open_all(self._split[self._root])

    def has_settled(self, weight: Weight) -> bool:
        return weight.number in self._settled and weight.near is None

    def release(self) -> None:
        """A graph may outlive the weights, and still has these hooks."""
        self._weights, self._entered = (), []

    @_compat.never_traced
    def _enter(self, call: _Call, _: Any) -> None:
        self._meet()
        if self._weights and not call.was_left and call not in self._entered:
            self._entered.append(call)
            open_all(call.weights)

    @_compat.never_traced
    @torch.no_grad()
    def _leave(self, call: _Call, _: Any) -> None:
        self._meet()
        call.was_left = not _compat.graph_is_retained()
        if call in self._entered and not call.is_the_models:
            self._entered.remove(call)
            in_use = {weight.number for other in self._entered for weight in other.weights}
            self._settle(done := [weight for weight in call.weights if weight.number not in in_use])
            self._settled.update(weight.number for weight in done)


def sharded_modules_in(model: nn.Module) -> list[Any]:
    """From the outermost. Those of `replicate` are among them."""
    from torch.distributed.fsdp import FSDPModule

    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def on_gradients(values: Any, hook: Callable[[Tensor], None]) -> None:
    for tensor in _compat.tensors_in(values):
        if tensor.grad_fn is not None:
            tensor.register_hook(hook)
