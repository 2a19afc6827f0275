"""The base class of altopt's optimizers: how a step is checked and taken."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from altopt.kernels.backends import Backend, check_backend_name, select_backend
from altopt.kernels.jobs.rules import StepNumbers
from altopt.kernels.jobs.tensors import DTYPE_CODES, check_addressable, has_overlap
from altopt.optim.capture import refuse_graph_capture
from altopt.optim.nonfinite import SkipWatch
from altopt.optim.replay import Replay, Step
from altopt.optim.shards import is_dtensor, local, shard_of
from altopt.optim.slots import Slot, check_placement
from altopt.optim.stateful import StatefulOptimizer

_NUMBER_KEYS = {"lr", "lr_ratio", "scale", "weight_decay", "betas", "eps"}
"""The group keys that reach a kernel through `_step_numbers` alone."""


class KernelOptimizer(StatefulOptimizer):
    """A subclass turns slots into kernel jobs in `_update`."""

    _step_instead: Callable[[], None] | None = None
    """What `step` does while `step_in_backward` has taken over."""

    def __init__(self, params: ParamsT, defaults: dict[str, Any], backend: str) -> None:
        check_backend_name(backend)
        self._backend_choice = backend
        self._last_backend: str | None = None
        self._skips = SkipWatch()
        self._replays: dict[int, Replay] = {}
        """By the position of the first slot: stepping during backward takes a few at a time."""
        super().__init__(params, defaults)

    @property
    def backend(self) -> str | None:
        """The backend that the last step used; None before the first."""
        return self._last_backend

    def _update(self, slots: Sequence[Slot], backend: Backend) -> None:
        """Step checked parameters, on one device, that have gradients. Flags from kernels go to `self._skips`."""
        raise NotImplementedError

    def _step_numbers(self, slot: Slot, step: int) -> StepNumbers:
        """What `_update` puts into the slot's jobs at that step. Slots of one group and `_is_projected` agree."""
        raise NotImplementedError

    def _is_steady(self, step: Step) -> bool:
        """Whether `_update` would do what it does in most steps."""
        return True

    def _partners(self, slots: Sequence[Slot]) -> list[Tensor]:
        """The other parameters that `_update` would look at."""
        return []

    def _options(self, groups: Sequence[dict[str, Any]]) -> list[Any]:
        """All that `_update` depends on, beside tensors and `_step_numbers`."""
        keys = [key for key in (*self.defaults, *self._optional_keys) if key not in _NUMBER_KEYS]
        return [group.get(key) for group in groups for key in keys]

    def _stepped_together(self) -> list[tuple[int, ...]]:
        """All positions, in the sets that `_update` must be given whole."""
        return [(slot.position,) for slot in self._slots()]

    def _check_low_rank_gradients(self, purpose: str) -> None:
        """Refuse if some group cannot step from what `_low_rank_gradient` returns."""

    def _is_projected(self, slot: Slot) -> bool:
        return False

    def _low_rank_gradient(self, slot: Slot) -> Tensor | None:
        """A smaller, linear function of the gradient that is all the next step needs, if there is one."""
        return None

    @torch._disable_dynamo  # The kernels take raw pointers, so there is nothing to trace.
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. Returns what `closure` returns."""
        refuse_graph_capture()
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        slots = [slot for slot in self._slots() if slot.grad is not None]
        if self._asks_only_for_state(slots):
            for slot in slots:
                self._check_slot(slot)
                self._state(slot)
        elif self._step_instead is not None:
            self._step_instead()
        else:
            self._step_slots(slots)
        return loss

    @torch.no_grad()
    def _step_slots(self, slots: Sequence[Slot]) -> None:
        """Check everything, and only then change anything."""
        if slots:
            groups = list({id(slot.group): slot.group for slot in slots}.values())
            for group in groups:
                self._check_group(group)
            self._replay_or_build(slots, groups)
        self._skips.report()

    def _replay_or_build(self, slots: Sequence[Slot], groups: list[dict[str, Any]]) -> None:
        """A step that is like the one before is recorded, and those like it after that are replayed."""
        backend = select_backend(self._backend_choice, slots[0].param.device)

        def described() -> Step:
            return Step(slots, self.state, self._partners(slots), (backend, self._options(groups)))

        replay, step = self._replays.get(slots[0].position), described()
        if replay is None or not replay.fits(step):
            if self._build(slots) == 1 and step.is_plain() and backend.name != "reference":
                self._replays[slots[0].position] = Replay(described())
        elif not self._is_steady(step) or replay.is_unrepeatable:
            self._build(slots)
        elif replay.is_recorded:
            replay.run(step, self._step_numbers, self._skips)
        else:
            kinds = [(id(slot.group), self._is_projected(slot)) for slot in slots]
            replay.record(step, kinds, lambda: self._update(slots, backend), self._skips)
        self._last_backend = select_backend(self._backend_choice, slots[-1].param.device).name

    def _build(self, slots: Sequence[Slot]) -> int:
        """Step by new jobs. Returns the number of devices."""
        by_device: dict[torch.device, list[Slot]] = {}
        for slot in slots:
            self._check_slot(slot)
            by_device.setdefault(slot.param.device, []).append(slot)
        backends = {device: select_backend(self._backend_choice, device) for device in by_device}
        for device, backend in backends.items():
            self._update(by_device[device], backend)
        return len(backends)

    def _check_slot(self, slot: Slot) -> None:
        param, grad = slot.param, slot.grad
        if grad is not None and grad.layout is not torch.strided:
            raise ValueError(f"{slot.name} has a sparse gradient; altopt needs dense ones (sparse=False)")
        if param.dtype not in DTYPE_CODES or (grad is not None and grad.dtype not in DTYPE_CODES):
            found = param.dtype if param.dtype not in DTYPE_CODES or grad is None else grad.dtype
            raise TypeError(f"{slot.name} or its gradient is {found}; altopt steps float32, bfloat16 and float16")
        if type(param) is not torch.nn.Parameter or param.__dict__:
            check_placement(slot)
        if has_overlap(local(param)):
            raise ValueError(f"{slot.name} has elements that share memory; clone it")
        try:
            check_addressable("it", local(param))
            if grad is not None:
                check_addressable("its gradient", local(grad))
        except (TypeError, ValueError) as reason:
            raise type(reason)(f"{slot.name} cannot be stepped: {reason}") from None

    def _asks_only_for_state(self, slots: Sequence[Slot]) -> bool:
        """Whether this is torch.distributed.checkpoint's dummy step, which must not count as a step."""
        if not slots or any(self.state.values()) or any(group["lr"] != 0 for group in self.param_groups):
            return False
        used = [local(slot.grad).count_nonzero() for slot in slots]
        for slot, count in zip(slots, used, strict=True):
            # Shards must agree, or some would go on to a collective alone.
            if is_dtensor(slot.grad) and (shard := shard_of(slot.param)):
                torch.distributed.all_reduce(count, group=shard.group)
        return not any(used)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_backend_choice": self._backend_choice, "_last_backend": self._last_backend}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._skips = SkipWatch()
        self._replays = {}


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """The optimizer inside Accelerate's wrappers."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    return optimizer
