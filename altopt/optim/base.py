"""The base class of altopt's optimizers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from altopt._warnings import warn
from altopt.kernels.backends import Backend, check_backend_name, select_backend
from altopt.kernels.jobs.tables import DTYPE_CODES, has_overlap
from altopt.optim import saved_state
from altopt.optim.nonfinite import SkipWatch
from altopt.optim.options import check_flag, check_number, misspelt_keys
from altopt.optim.shards import is_dtensor, local, shard_of, split_like
from altopt.optim.slots import Field, Layout, Slot


class KernelOptimizer(Optimizer):
    """Everything but the update: checks, the backend, and saved state.

    A subclass describes its state in `_layout` and turns slots into kernel jobs in `_update`. Its defaults include
    `lr`, `weight_decay` and `stochastic_rounding`.
    """

    _algorithm: ClassVar[str]
    """Optimizers load each other's state if they agree in this."""
    _optional_keys: ClassVar[tuple[str, ...]] = ()
    """Group keys that have no default."""
    _matching_keys: ClassVar[tuple[str, ...]] = ()
    """Group keys in which a checkpoint must agree with the optimizer."""
    _kept_keys: ClassVar[tuple[str, ...]] = ()
    """Group keys that a checkpoint does not overwrite."""
    _step_instead: Callable[[], None] | None = None
    """What `step` does while `step_in_backward` has taken over."""

    def __init__(self, params: ParamsT, defaults: dict[str, Any], backend: str) -> None:
        check_backend_name(backend)
        self._backend_choice = backend
        self._last_backend: str | None = None
        self._skips = SkipWatch()
        # These live in the groups because torch.distributed.checkpoint drops other top-level keys.
        labels = {"algorithm": self._algorithm, "format_version": saved_state.FORMAT_VERSION}
        self._check_group(defaults | {"params": []})
        super().__init__(params, defaults | labels)

    @property
    def backend(self) -> str | None:
        """The backend that the last step used; None before the first."""
        return self._last_backend

    def _layout(self, slot: Slot) -> Layout:
        """The state of one parameter: it is allocated, saved and checked from this."""
        raise NotImplementedError

    def _update(self, slots: Sequence[Slot], backend: Backend) -> None:
        """Step checked parameters, on one device, that have gradients. Flags from kernels go to `self._skips`."""
        raise NotImplementedError

    def _check_group(self, group: dict[str, Any]) -> None:
        """Refuse bad options. Runs when a group is added or loaded, and before each step."""
        check_number("lr", group["lr"])
        check_number("weight_decay", group["weight_decay"])
        check_flag("stochastic_rounding", group["stochastic_rounding"])

    def _adopt_group(self, group: dict[str, Any]) -> None:
        """Complete and check a new group, which is already the last of `param_groups`; an error takes it out again."""
        self._check_group(group)
        if len(set(group["params"])) != len(group["params"]):
            raise ValueError("a parameter appears twice in one group, and would be stepped twice")
        for slot in _group_slots(group, sum(len(earlier["params"]) for earlier in self.param_groups[:-1])):
            _check_placement(slot)
        for key, meant in misspelt_keys(group, {*self.defaults, *self._optional_keys, "params", "param_names"}).items():
            warn(f"the group key {key!r} has no effect; did you mean {meant!r}?")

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

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        # torch refuses to mix groups with and without names, which adding to our own named groups would do.
        earlier, self.param_groups = self.param_groups, []
        try:
            super().add_param_group(param_group)
        finally:
            self.param_groups = earlier
        if any(not set(param_group["params"]).isdisjoint(group["params"]) for group in earlier):
            raise ValueError("some parameters appear in more than one parameter group")
        earlier.append(param_group)
        try:
            self._adopt_group(param_group)
        except BaseException:
            earlier.pop()
            raise

    @torch._disable_dynamo  # The kernels take raw pointers, so there is nothing to trace.
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. Returns what `closure` returns."""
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

    def _slots(self) -> list[Slot]:
        slots: list[Slot] = []
        for group in self.param_groups:
            slots += _group_slots(group, len(slots))
        return slots

    @torch.no_grad()
    def _step_slots(self, slots: Sequence[Slot]) -> None:
        """Check everything, and only then change anything."""
        for group in {id(slot.group): slot.group for slot in slots}.values():
            self._check_group(group)
        by_device: dict[torch.device, list[Slot]] = {}
        for slot in slots:
            self._check_slot(slot)
            by_device.setdefault(slot.param.device, []).append(slot)
        backends = {device: select_backend(self._backend_choice, device) for device in by_device}
        for device, backend in backends.items():
            self._update(by_device[device], backend)
            self._last_backend = backend.name
        self._skips.report()

    def _check_slot(self, slot: Slot) -> None:
        param, grad = slot.param, slot.grad
        if grad is not None and grad.layout is not torch.strided:
            raise ValueError(f"{slot.name} has a sparse gradient; altopt needs dense ones (sparse=False)")
        if param.dtype not in DTYPE_CODES or (grad is not None and grad.dtype not in DTYPE_CODES):
            found = param.dtype if param.dtype not in DTYPE_CODES or grad is None else grad.dtype
            raise TypeError(f"{slot.name} or its gradient is {found}; altopt steps float32, bfloat16 and float16")
        if type(param) is not torch.nn.Parameter or param.__dict__:
            _check_placement(slot)
        if has_overlap(local(param)):
            raise ValueError(f"{slot.name} has elements that share memory; clone it")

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

    def _state(self, slot: Slot) -> dict[str, Any]:
        """The live state, allocated on first use. It holds plain tensors: this process's part of each field."""
        state = self.state[slot.param]
        if not state:
            state.update(self._new_state(slot))
        return state

    def _new_state(self, slot: Slot) -> dict[str, Any]:
        def initial(entry: Any) -> Any:
            if not isinstance(entry, Field):
                return entry
            return torch.zeros(entry.local_shape(slot.param), dtype=entry.dtype, device=slot.param.device)

        return {key: initial(entry) for key, entry in self._layout(slot).items()}

    def _saved(self, slot: Slot, state: dict[str, Any]) -> dict[str, Any]:
        """One parameter's live state as it is saved: split fields become DTensors, so that they can be resharded."""
        saved = dict(state)
        if shard_of(slot.param):
            for key, field in self._layout(slot).items():
                if isinstance(field, Field) and field.split:
                    saved[key] = split_like(slot.param, state[key], field.shape)
        return saved

    def _check_saved(self, slot: Slot, saved: Mapping[str, Any]) -> None:
        """Refuse state that contradicts the options it was saved with, which are those of the slot's group."""

    def _restored(self, slot: Slot, saved: Mapping[str, Any]) -> dict[str, Any]:
        """The inverse of `_saved`. It changes nothing, and raises `ValueError` if the state does not fit."""
        return saved_state.restored_state(slot, self._layout(slot), saved)

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values only. With sharded parameters, every process must call it."""

        def export(_: Optimizer, packed: dict[str, Any]) -> None:
            for group in packed["param_groups"]:
                group.update({key: saved_state.plain(value) for key, value in group.items()})
            slots = self._slots()
            states = {position: state for position, state in packed["state"].items() if state}
            if states:  # torch.distributed.checkpoint asks a checkpoint for the state of idle experts too.
                idle = [slot for slot in slots if slot.param.requires_grad and slot.position not in states]
                states |= {slot.position: self._new_state(slot) for slot in idle}
            packed["state"] = {position: self._saved(slots[position], states[position]) for position in sorted(states)}

        with self.register_state_dict_post_hook(export, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take in the whole state, or raise `ValueError` and leave the optimizer as it was."""
        # torch's own would cast uint8 codes to the parameter's dtype, and garble strings.
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = dict(state_dict)
            state_dict = pre_hook(self, state_dict) or state_dict
        groups, states = [], {}
        position = 0
        for live, saved in zip(self.param_groups, saved_state.saved_groups(state_dict, self.param_groups), strict=True):
            group = saved_state.merged_group(live, saved, self._matching_keys, self._kept_keys)
            self._check_group(group)
            groups.append(group)
            for index, (param, key) in enumerate(zip(live["params"], saved["params"], strict=True)):
                if entry := state_dict["state"].get(key):
                    slot = Slot(param, None, group, position + index, index)
                    self._check_saved(slot._replace(group=group | saved | {"params": live["params"]}), entry)
                    states[param] = self._restored(slot, entry)
            position += len(live["params"])
        for live, group in zip(self.param_groups, groups, strict=True):
            live.update(group)
        self.state.clear()
        self.state.update(states)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_backend_choice": self._backend_choice, "_last_backend": self._last_backend}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._skips = SkipWatch()


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """The optimizer inside Accelerate's wrappers."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    return optimizer


def _group_slots(group: dict[str, Any], start: int) -> list[Slot]:
    new = tuple.__new__  # Half the time of `Slot(...)`, for thousands of adapters in every step.
    return [new(Slot, (param, param.grad, group, start + at, at, False)) for at, param in enumerate(group["params"])]


def _check_placement(slot: Slot) -> None:
    param = slot.param
    if any(hasattr(param, mark) for mark in ("_fsdp_flattened", "_is_flat_param", "ds_id")):
        raise ValueError(f"{slot.name} was flattened by FSDP1 or ZeRO; altopt works with DDP and FSDP2 (fully_shard)")
    try:
        shard_of(param)
    except ValueError as reason:
        raise ValueError(f"{slot.name} {reason}") from None
    if is_dtensor(slot.grad) and getattr(slot.grad, "placements", None) != getattr(param, "placements", None):
        raise ValueError(f"{slot.name} and its gradient are sharded in different ways")
