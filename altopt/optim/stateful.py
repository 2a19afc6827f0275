"""What an optimizer holds: checked groups, and state that is allocated, saved and loaded from one description."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import Optimizer, ParamsT

from altopt._warnings import warn
from altopt.optim import saved_state
from altopt.optim.options import check_flag, check_number, misspelt_keys
from altopt.optim.shards import shard_of, split_like
from altopt.optim.slots import Field, Layout, Slot, check_placement, group_slots


class StatefulOptimizer(Optimizer):
    """A subclass describes its state in `_layout`. Its defaults include `lr`, `weight_decay`, `stochastic_rounding`."""

    _algorithm: ClassVar[str]
    """Optimizers load each other's state if they agree in this."""
    _optional_keys: ClassVar[tuple[str, ...]] = ()
    """Group keys that have no default."""
    _matching_keys: ClassVar[tuple[str, ...]] = ()
    """Group keys in which a checkpoint must agree with the optimizer."""
    _kept_keys: ClassVar[tuple[str, ...]] = ()
    """Group keys that a checkpoint does not overwrite."""

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        # These live in the groups because torch.distributed.checkpoint drops other top-level keys.
        labels = {"algorithm": self._algorithm, "format_version": saved_state.FORMAT_VERSION}
        self._check_group(defaults | {"params": []})
        super().__init__(params, defaults | labels)

    def _layout(self, slot: Slot) -> Layout:
        """The state of one parameter: it is allocated, saved and checked from this."""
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
        for slot in group_slots(group, sum(len(earlier["params"]) for earlier in self.param_groups[:-1])):
            check_placement(slot)
        for key, meant in misspelt_keys(group, {*self.defaults, *self._optional_keys, "params", "param_names"}).items():
            warn(f"the group key {key!r} has no effect; did you mean {meant!r}?")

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

    def _slots(self) -> list[Slot]:
        slots: list[Slot] = []
        for group in self.param_groups:
            slots += group_slots(group, len(slots))
        return slots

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
