"""Stepping each weight as its gradient arrives, so that the gradients are never all alive at once."""

import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from altopt import _compat
from altopt._warnings import warn
from altopt.optim.backward_pass import call_when_backward_ends
from altopt.optim.capture import refuse_graph_capture
from altopt.optim.loops import Loop, running_loop
from altopt.optim.optimizer import RuleOptimizer, unwrapped
from altopt.optim.options import check_integer
from altopt.optim.shards import is_dtensor, local
from altopt.optim.slots import Slot, check_slot, with_gradient_in_place

_MOST_DROPPED = 10
"""So many in a row are no accident, such as a lack of memory."""


def step_in_backward(
    optimizer: Optimizer,
    accumulation_steps: int = 1,
    *,
    max_grad_norm: float | None = None,
    grad_scaler: "torch.amp.GradScaler | None" = None,
) -> "BackwardStepper":
    """From now on, every `accumulation_steps`-th `backward()` steps the optimizer and frees each gradient at once.

    The loop needs no other change. `optimizer.step()` finishes a window that is incomplete, and otherwise does
    nothing; `optimizer.zero_grad()` drops one. `.grad` is None after `backward()`, so `clip_grad_norm_` is refused.
    Pass the `max_grad_norm` and `grad_scaler` that your loop uses, and they are refused before any weight moves.
    A later call on the same parameters replaces this one. `handle.remove()` ends it, as does leaving `with handle:`.
    """
    inner = unwrapped(optimizer)
    if not isinstance(inner, RuleOptimizer):
        raise TypeError(f"step_in_backward needs one of altopt's optimizers, not {type(inner).__name__}")
    check_integer("accumulation_steps", accumulation_steps, 1)
    _check_no_gradient_is_read(max_grad_norm, grad_scaler or getattr(optimizer, "scaler", None))
    _check_running_loop(inner, accumulation_steps)
    for rule in inner.rules:
        rule.check_stepping_in_backward(inner.param_groups, accumulation_steps > 1)
    for slot in inner.slots():
        if slot.param.requires_grad:
            _check_not_replicated(slot.param)
            check_slot(slot)
    return BackwardStepper(inner, accumulation_steps)


def step_in_backward_of_a_trainer(optimizer: Optimizer, loop: Loop) -> "BackwardStepper":
    """A trainer calls `step()` after every window, so there one pass too many is an error."""
    handle = step_in_backward(optimizer, loop.accumulation_steps, max_grad_norm=loop.clipping, grad_scaler=loop.scaler)
    handle._step_is_promised = True
    return handle


def _check_no_gradient_is_read(max_grad_norm: float | None, scaler: Any) -> None:
    if max_grad_norm:
        raise ValueError(
            "global-norm clipping needs all gradients at once, and stepping during backward frees each as it comes; "
            "drop clip_grad_norm_, or set max_grad_norm=0 (Lightning's gradient_clip_val). AdamW8bit's "
            "percentile_clipping clips each parameter, and GaLore can clip with low_rank_backward"
        )
    if scaler is not None and scaler.is_enabled():
        raise ValueError(
            "a GradScaler must see all gradients before any weight moves, so it cannot be combined with stepping "
            "during backward; train in bf16, which needs none"
        )


def _check_running_loop(optimizer: RuleOptimizer, accumulation_steps: int) -> None:
    if loop := running_loop():
        _check_no_gradient_is_read(loop.clipping, loop.scaler)
        # FSDP2 may reduce only the last micro-batch, and the others then go uncounted.
        if loop.accumulation_steps > accumulation_steps and not any(is_dtensor(s.param) for s in optimizer.slots()):
            raise ValueError(
                f"the trainer accumulates {loop.accumulation_steps} batches for a step, but step_in_backward has "
                f"accumulation_steps={accumulation_steps}; {loop.advice}"
            )


def _check_not_replicated(param: Tensor) -> None:
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1 and not is_dtensor(param):
        raise ValueError(
            "under DDP, stepping during backward would step before the gradients are averaged, and DDP's buckets keep "
            "them all anyway; shard the model with FSDP2 (fully_shard) first, or use the ordinary step"
        )


class BackwardStepper:
    """The handle that `step_in_backward` returns."""

    def __init__(self, optimizer: RuleOptimizer, accumulation_steps: int) -> None:
        self._optimizer = optimizer
        self._accumulation_steps = accumulation_steps
        self._held: dict[int, Slot] = {}
        """By position, the sum of the gradients of this window's earlier passes."""
        self._lock = threading.RLock()  # Each device's hooks run in a thread of their own.
        self._finished_passes = 0
        self._arrived: set[int] = set()
        self._stepped: set[int] = set()
        self._pass_is_running: Callable[[], bool] = lambda: False
        self._windows = self._dropped_windows = 0
        """Those finished since the last `step()`, and those dropped since the last that was finished."""
        self._step_is_promised = self._has_seen_a_pass = self._has_seen_a_step = False
        self._hooks: list[_Hooks] = []
        self._hook_on()
        _compat.call_before_clipping(_refuse_clipping)

    def _hook_on(self) -> None:
        """Take the place of any stepper that these parameters have, this one included."""
        self._slots = [slot._replace(grad=None) for slot in self._optimizer.slots()]
        self._units = {position: unit for unit in _stepped_together(self._optimizer) for position in unit}
        for earlier in {stepper for slot in self._slots for stepper in steppers_on(slot.param)}:
            earlier.remove()
        self._hooks = [_Hooks(self, slot) for slot in self._slots if slot.param.is_floating_point()]
        self._optimizer.stepper = self

    def _on_load(self) -> None:
        """The loaded state may have arranged the parameters in another way."""
        self._drop_window()
        self._hook_on()

    def remove(self) -> None:
        """Go back to ordinary steps. Removing twice is harmless."""
        for hook in self._hooks:
            hook.remove()
        self._hooks = []
        if self._optimizer.stepper is self:
            self._optimizer.stepper = None
        held, self._held = self._held, {}
        if held:
            warn("the gradients of an incomplete accumulation window were dropped; call optimizer.step() to use them")

    def abandon(self) -> None:
        """Remove it without a word on an unfinished window, as when training has been interrupted."""
        self._held = {}
        self.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.remove()

    def _current(self, position: int) -> Slot:
        slot = self._slots[position]
        return slot._replace(grad=slot.param.grad)

    @torch.no_grad()
    def _on_gradient(self, position: int, param: Tensor) -> None:
        if param.grad is None:
            return
        refuse_graph_capture()
        with self._lock:
            if not self._arrived or not self._pass_is_running():
                _check_not_replicated(param)
                self._begin_pass()
            if position in self._stepped:
                raise RuntimeError(
                    f"{self._slots[position].name} got a second gradient in one backward pass, after it was stepped. "
                    "Reentrant checkpointing does that to shared weights; pass use_reentrant=False"
                )
            self._arrived.add(position)
            if self._finished_passes + 1 < self._accumulation_steps:
                self._hold(self._current(position))
            elif all(
                each in self._arrived or not self._slots[each].param.requires_grad for each in self._units[position]
            ):
                self._stepped.update(self._units[position])
                self._step(map(self._current, self._units[position]))

    def _begin_pass(self) -> None:
        for hooks in self._hooks:
            hooks.check_order()
        if not self._has_seen_a_pass:
            _check_running_loop(self._optimizer, self._accumulation_steps)
            self._has_seen_a_pass = True
        if self._windows and self._step_is_promised:
            raise RuntimeError(
                "the loss runs more backward passes than the trainer has micro-batches, as cached losses do, so "
                "stepping during backward has stepped too early. Use the ordinary step, or LowRankBackward"
            )
        self._arrived.clear()
        self._stepped.clear()
        self._pass_is_running = call_when_backward_ends(self._end_pass)

    @_compat.never_traced
    def _end_pass(self) -> None:
        with self._lock:
            self._arrived.clear()
            self._finished_passes += 1
            if self._finished_passes == self._accumulation_steps:
                self._finish_window()

    def _on_step(self) -> None:
        if not self._has_seen_a_step:  # A GPU runs its backward pass in another thread, which sees no trainer.
            _check_running_loop(self._optimizer, self._accumulation_steps)
            self._has_seen_a_step = True
        windows = self._windows + bool(self._finished_passes)
        self._finish_window()
        self._windows = 0
        if windows > 1:
            warn(
                "stepping during backward took several steps for one optimizer.step(). If your loop accumulates or "
                "caches gradients, pass its number of backward passes as accumulation_steps, which is "
                f"{self._accumulation_steps}. If it means to step so often, call optimizer.step() after every window"
            )

    def _drop_window(self) -> None:
        had_begun, self._held, self._finished_passes = bool(self._held), {}, 0
        self._arrived.clear()
        self._dropped_windows += had_begun
        if had_begun and self._dropped_windows >= 2:
            message = "accumulation windows keep being dropped unfinished; call zero_grad() only between windows"
            if self._dropped_windows >= _MOST_DROPPED:
                raise RuntimeError(f"nothing trains, since {message}")
            warn(message)

    @torch.no_grad()
    def _finish_window(self) -> None:
        """Step what is left: weights that the last pass did not reach, or all of an incomplete window."""
        self._finished_passes = self._dropped_windows = 0
        self._windows += 1
        self._arrived.clear()
        slots = self._optimizer.slots()
        if len(slots) < len(self._slots) or any(
            now.param is not then.param for now, then in zip(slots, self._slots, strict=False)
        ):
            raise RuntimeError(
                "the optimizer's parameters were replaced; call step_in_backward after sharding the model"
            )
        waiting = {slot.position for slot in slots if slot.grad is not None or slot.position in self._held}
        # One at a time, since gradients held on the host come back to the device.
        for unit in _stepped_together(self._optimizer) if waiting else ():
            if not waiting.isdisjoint(unit):
                self._step(slots[position] for position in unit)
                for position in unit:
                    slots[position] = slots[position]._replace(grad=None)

    def _hold(self, slot: Slot) -> None:
        """Add the slot's gradient to its sum, and free it."""
        check_slot(slot := with_gradient_in_place(slot))
        state, total = self._optimizer.state.get(slot.param, {}), self._held.get(slot.position)
        self._held[slot.position] = self._optimizer._rule_of(slot).held(slot, state, total)
        slot.param.grad = None

    def _released(self, slot: Slot) -> Slot:
        """The slot with the window's gradient, its own included. Neither is kept any longer."""
        if slot.grad is not None and slot.position in self._held:
            self._hold(slot)
        total, slot.param.grad = self._held.pop(slot.position, None), None
        return slot._replace(grad=local(total.grad).to(slot.param.device), condensed=total.condensed) if total else slot

    def _step(self, slots: Iterable[Slot]) -> None:
        released = [self._released(slot) for slot in slots]
        self._optimizer._step_slots([slot for slot in released if slot.grad is not None])
        _compat.mark_as_stepped(self._optimizer)


def _stepped_together(optimizer: RuleOptimizer) -> list[tuple[int, ...]]:
    """The parameters' positions, in the sets that step together."""
    optimizer._survey()
    units = optimizer._units(optimizer.slots())
    return [tuple(slot.position for slot in unit.slots) for unit in units]


class _Hooks:
    """One parameter's two hooks. A frozen parameter gets them too, since it may be thawed.

    The first runs before the gradient is accumulated, and moves the second, which steps, behind all of the user's.
    Only the first holds the stepper strongly, since Python's collector sees no cycle through the second kind.
    """

    __torch_unserializable__ = True

    def __init__(self, stepper: BackwardStepper, slot: Slot) -> None:
        self.stepper, self._slot, trains = stepper, slot, slot.param.requires_grad
        self._step = functools.partial(_call_weakly, weakref.WeakMethod(stepper._on_gradient), slot.position)
        self._before = slot.param.requires_grad_().register_hook(self)
        self._after = slot.param.register_post_accumulate_grad_hook(self._step)
        slot.param.requires_grad_(trains)

    @_compat.never_traced
    def __call__(self, _: Tensor) -> None:
        if _compat.gradient_hooks(self._slot.param)[-1] is not self._step and self._slot.param.requires_grad:
            self._after.remove()
            self._after = self._slot.param.register_post_accumulate_grad_hook(self._step)

    def check_order(self) -> None:
        """FSDP2 calls only the second kind of hook on its shards, so there nothing could move ours."""
        if is_dtensor(self._slot.param) and _compat.gradient_hooks(self._slot.param)[-1] is not self._step:
            raise RuntimeError(
                f"a hook on the gradient of {self._slot.name} would run after its step; "
                "under FSDP2, register hooks before you call step_in_backward"
            )

    def remove(self) -> None:
        self._before.remove()
        self._after.remove()


@_compat.never_traced
def _call_weakly(method: Callable[[], Any], position: int, param: Tensor) -> None:
    method()(position, param)


def steppers_on(param: Tensor) -> list[BackwardStepper]:
    hooks = _compat.tensor_hooks(param).values() if _compat.has_tensor_hooks(param) else ()
    return [hook.stepper for hook in hooks if isinstance(hook, _Hooks)]


def _refuse_clipping(params: list[Tensor], max_norm: float) -> None:
    """A loop's own `clip_grad_norm_` would find no gradients, and so do nothing. An infinite bound only measures."""
    if max_norm < math.inf and any(param.grad is None and steppers_on(param) for param in params):
        _check_no_gradient_is_read(max_norm, None)
