"""A parameter's live state: its layout, and bringing whatever is there into that layout.

Live state holds plain tensors: this process's part of each. Users may edit it, as torch allows.
"""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from altopt.kernels.tensors import check_addressable
from altopt.optim.formats.base import Float32, Format
from altopt.optim.formats.coded import FourBit, eight_bit_of_version
from altopt.optim.formats.stored import SCALES, Stored, blocks_of
from altopt.optim.saved_groups import FORMAT_VERSION
from altopt.optim.shards import Cut, Part, local, own_elements, own_shape, part_of
from altopt.optim.slots import Slot

State = dict[str, Any]
AFRESH = "If its shape or options changed after its first step, delete its entry in optimizer.state to start afresh"


class Count(NamedTuple):
    """A Python int that starts at 0."""

    advances: bool = True
    """Whether it counts the parameter's steps, which the optimizer does."""
    optional: bool = False
    """Whether it may be missing beside the others, and then starts afresh."""


class Field(NamedTuple):
    """A tensor that starts as zeros. Its shape is that of the whole, however it is sharded."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    split: bool = False
    """Where the parameter is sharded, so is this tensor's first dimension; otherwise every process has all of it."""
    signed: bool = False
    optional: bool = False
    cut: Cut | None = None
    """How it is split, if that is otherwise than the parameter."""

    def part(self, param: Tensor) -> Part:
        return None if not self.split else part_of(param) if self.cut is None else self.cut

    def own_shape(self, param: Tensor) -> tuple[int, ...]:
        return own_shape(self.part(param), self.shape)


class Moment(NamedTuple):
    """A running average in some format, split as its parameter is. Under any other format it is converted."""

    shape: tuple[int, ...]
    format: Format
    paged: bool = False
    """Whether it lives in pinned host memory."""
    optional: bool = False
    may_be_packed: bool = False
    """Whether its rule ever keeps it in 4 bits."""
    cut: Cut | None = None

    def part(self, param: Tensor) -> Part:
        return part_of(param) if self.cut is None else self.cut

    def fields(self, key: str, format: Format | None = None) -> dict[str, Field]:
        """The tensors that the moment is saved as, in its own format or another."""
        format = format or self.format
        scales = Field((len(blocks_of(format, range(math.prod(self.shape)))),))
        values = Field(format.stored_shape(self.shape), format.dtype, split=True, signed=format.signed, cut=self.cut)
        return {key: values, key + SCALES: scales} if format.block else {key: values}

    def format_of(self, codes: Any, version: int = FORMAT_VERSION) -> Format:
        """Codes of 4 bits are known by their rows, which are half as long."""
        if self.may_be_packed and isinstance(codes, Tensor) and codes.ndim and 2 * codes.shape[-1] == self.shape[-1]:
            return FourBit(signed=True)
        return eight_bit_of_version(version, self.format.signed)


Layout = Mapping[str, Count | Field | Moment | None]
"""A parameter's state keys. None marks one that other options would need, and that is dropped if it is there."""


def keys_of(layout: Layout) -> set[str]:
    return {*layout, *(key + SCALES for key, entry in layout.items() if isinstance(entry, Moment))}


def fields_of(layout: Layout) -> dict[str, Field]:
    fields: dict[str, Field] = {}
    for key, entry in layout.items():
        fields |= entry.fields(key) if isinstance(entry, Moment) else {key: entry} if isinstance(entry, Field) else {}
    return fields


def settled(slot: Slot, layout: Layout, state: Mapping[str, Any]) -> State:
    """`state` as the layout asks, with the user's own keys. It changes nothing, and copies only what it converts."""
    ours, result = keys_of(layout), State()
    is_new = ours.isdisjoint(state)
    for key, entry in layout.items():
        if entry is None:
            continue
        if key not in state:
            if not (is_new or entry.optional):
                raise ValueError(f"the state of {slot.name} has no {key!r}. {AFRESH}")
            result |= _new(slot, key, entry)
        elif isinstance(entry, Moment):
            result |= placed(slot, entry, _live_moment(slot, key, entry, state), copy=False).as_state(key)
        elif isinstance(entry, Field):
            value, shape = state[key], entry.own_shape(slot.param)
            is_one_for_all_experts = not isinstance(value, Tensor) or value.ndim == 0
            if entry.dtype is torch.int64 and is_one_for_all_experts:
                value = torch.full(shape, as_count(f"the {key} of {slot.name}", value))
            tensor = _live_tensor(slot, key, value, shape, entry.dtype)
            result[key] = tensor.to(slot.param.device, entry.dtype).contiguous()
        else:
            result[key] = as_count(f"the {key} of {slot.name}", state[key])
    return result | {key: value for key, value in state.items() if key not in ours}


def placed(slot: Slot, moment: Moment, stored: Stored, *, copy: bool) -> Stored:
    """`stored` in the moment's format and memory."""

    def is_ready(tensor: Tensor, dtype: torch.dtype) -> bool:
        is_home = tensor.is_pinned() if moment.paged else tensor.device == slot.param.device
        return tensor.dtype is dtype and tensor.is_contiguous() and (is_home or not tensor.numel())

    if not copy and stored.format == moment.format:  # noqa: SIM102
        if is_ready(stored.values, moment.format.dtype) and is_ready(stored.scales, torch.float32):
            return stored
    if moment.paged:
        torch.accelerator.synchronize(slot.param.device)  # The last step's moments may still be on their way.
    stored = stored.converted(moment.format, torch.device("cpu") if moment.paged else slot.param.device)
    if moment.paged:
        return stored._replace(values=stored.values.pin_memory(), scales=stored.scales.pin_memory())
    return stored


def as_count(name: str, value: Any) -> int:
    """torch counts its steps in a float tensor, and code that resets them does the same."""
    number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if not isinstance(number, Real) or not 0 <= float(number) < 2**53 or number % 1:
        raise ValueError(f"{name} is {value!r}, not a count")
    return int(float(number))


def _new(slot: Slot, key: str, entry: Count | Field | Moment) -> State:
    if isinstance(entry, Count):
        return {key: 0}
    if isinstance(entry, Field):
        return {key: torch.zeros(entry.own_shape(slot.param), dtype=entry.dtype, device=slot.param.device)}
    shard, device = entry.part(slot.param), torch.device("cpu") if entry.paged else slot.param.device
    zeros = Stored.zeros(entry.format, own_shape(shard, entry.shape), own_elements(shard, entry.shape).start, device)
    return placed(slot, entry, zeros, copy=False).as_state(key)


def _live_moment(slot: Slot, key: str, moment: Moment, state: Mapping[str, Any]) -> Stored:
    shard, values, signed = moment.part(slot.param), local(state[key]), moment.format.signed
    elements, shape = own_elements(shard, moment.shape), own_shape(shard, moment.shape)
    is_float = isinstance(values, Tensor) and values.is_floating_point()
    if key + SCALES in state and is_float and values.any():
        raise ValueError(
            f"the coded {key} of {slot.name} was replaced by floats, which may be values or only scaled codes. Zero or "
            f"mask it in place, scale {key + SCALES}, or delete that key to say that these are values"
        )
    format = Float32(signed) if is_float or key + SCALES not in state else moment.format_of(values)
    values = _live_tensor(slot, key, values, format.stored_shape(shape), format.dtype)
    scales, blocks = values.new_empty(0, dtype=torch.float32), (len(blocks_of(format, elements)),)
    if format.block:
        scales = _live_tensor(slot, key + SCALES, state[key + SCALES], blocks, torch.float32)
    return Stored(format, values, scales, elements.start)


def _live_tensor(slot: Slot, key: str, value: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Check a tensor of the live state, and return its local part. Any float type will do for another."""
    tensor = local(value)
    fits = isinstance(tensor, Tensor) and tensor.shape == shape
    if not fits or not (tensor.dtype is dtype or (tensor.is_floating_point() and dtype.is_floating_point)):
        raise ValueError(f"the {key} of {slot.name} is {described(tensor)}, not {dtype} of shape {shape}. {AFRESH}")
    check_addressable(f"the {key} of {slot.name}", tensor)
    return tensor


def described(value: Any) -> str:
    return f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
