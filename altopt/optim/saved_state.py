"""One parameter's state on its way into a checkpoint, and out of one of any format version."""

import copy
import logging
import math
from collections.abc import Collection, Container, Mapping
from typing import Any

import torch
from torch import Tensor

from altopt.optim import tiles
from altopt.optim.collectives import gathered
from altopt.optim.formats.base import Float32
from altopt.optim.formats.coded import EightBit, eight_bit_of_version
from altopt.optim.formats.stored import SCALES, Stored, blocks_of
from altopt.optim.shards import (
    Tile,
    is_dtensor,
    is_misplaced_for,
    local,
    own_elements,
    part_of,
    split_by_rows,
    split_like,
)
from altopt.optim.slots import Slot
from altopt.optim.state import Field, Layout, Moment, State, as_count, described, fields_of, keys_of, placed, settled

_log = logging.getLogger(__name__)


def saved_state(slot: Slot, layout: Layout, state: State) -> State:
    """The state as it is saved. Split tensors become DTensors, so that they can be resharded."""
    moments = {key: entry for key, entry in layout.items() if isinstance(entry, Moment)}
    if any(moment.paged for moment in moments.values()):
        torch.accelerator.synchronize(slot.param.device)  # The last step's moments may still be on their way.
    try:
        saved = settled(slot, layout, state)
    except (TypeError, ValueError) as reason:  # Losing the checkpoint would be worse. A step or a load raises it.
        _log.warning("a state is saved that no longer fits its parameter: %s", reason)
        return dict(state)
    if part_of(slot.param) is not None:
        for key, moment in ((key, moment) for key, moment in moments.items() if moment.format.block):
            part: Any = moment.part(slot.param)
            own = Stored(moment.format, saved[key], saved[key + SCALES], own_elements(part, moment.shape).start)
            if isinstance(part, Tile):
                saved |= tiles.as_saved(slot.param, own).as_state(key)
            else:
                saved |= own.with_whole_scales(part, math.prod(moment.shape), slot.param.device).as_state(key)
        split = {key: field for key, field in fields_of(layout).items() if field.split}
        saved |= {key: _as_dtensor(slot.param, field, saved[key]) for key, field in split.items()}
    return saved


def _as_dtensor(param: Tensor, field: Field, own: Tensor) -> Tensor:
    """No placement may describe a cut of its own, so such a tensor is dealt out anew."""
    if field.cut is None:
        return split_like(param, own, field.shape)
    return split_by_rows(param, gathered(field.cut, [own], field.shape[:1])[0])


def codes_in(state: State) -> list[Tensor]:
    return [value for key, value in state.items() if isinstance(value, Tensor) and f"{key}{SCALES}" in state]


def migrated(slot: Slot, layout: Layout, state: State, version: int, current: Container[Tensor]) -> State:
    """Convert live state from the codes of that version to today's. Those in `current` are today's already."""
    new = dict(state)
    for key, entry in layout.items():
        if isinstance(entry, Moment) and key + SCALES in state and state[key] not in current:
            signed, start = entry.format.signed, own_elements(entry.part(slot.param), entry.shape).start
            old = Stored(eight_bit_of_version(version, signed), state[key], state[key + SCALES], start)
            new |= old.converted(EightBit(signed), state[key].device).as_state(key)
    return new


def cut_to_own_rows(slot: Slot, layout: Layout, state: State) -> State:
    """This process's rows of the live tensors that it has whole. Format 2 kept a right basis so under FSDP2."""
    fields = {key: entry for key, entry in layout.items() if isinstance(entry, Field) and key in state}
    parts = {key: field.part(slot.param) for key, field in fields.items() if state[key].shape == field.shape}
    return {
        key: state[key][part.rows(len(state[key]))].clone()
        for key, part in parts.items()
        if part is not None and not isinstance(part, Tile)
    }


def check_all_arrived(slot: Slot, layout: Layout, layout_when_saved: Layout, saved: Mapping[str, Any]) -> None:
    for key, entry in layout_when_saved.items():
        if isinstance(entry, Field) and entry.optional and layout.get(key) and key not in saved:
            raise ValueError(f"the saved state of {slot.name} has no {key!r} among its keys")
        needs_scales = isinstance(entry, Moment) and entry.format.block and isinstance(saved.get(key), Tensor)
        if needs_scales and key + SCALES not in saved:
            raise ValueError(
                f"{slot.name} was saved with coded moments, but they arrive without their scales. "
                "torch.distributed.checkpoint cannot change their width: load with the width that they were saved in"
            )


def restored_state(
    slot: Slot, layout: Layout, saved: Mapping[str, Any], version: int, user_keys: Collection[str]
) -> State:
    """A checked copy of this process's part of `saved`. A moment may come as a `Stored`, in any format."""
    needed = {key for key, entry in layout.items() if entry is not None and not entry.optional}
    if not needed <= set(saved) <= {*keys_of(layout), *user_keys}:
        raise ValueError(f"the saved state of {slot.name} has the keys {sorted(saved)}, not {sorted(needed)}")
    state = {key: copy.deepcopy(saved[key]) for key in saved.keys() - keys_of(layout)}
    for key, entry in layout.items():
        if isinstance(entry, Moment):
            state |= placed(slot, entry, _own_moment(slot, key, entry, saved, version), copy=True).as_state(key)
        elif key in saved and isinstance(entry, Field):
            state[key] = _own_part(slot, key, entry, saved[key]).to(slot.param.device, copy=True)
        elif key in saved and entry is not None:
            state[key] = as_count(f"the saved {key} of {slot.name}", saved[key])
    return settled(slot, layout, state)


def _own_moment(slot: Slot, key: str, moment: Moment, saved: Mapping[str, Any], version: int) -> Stored:
    """This is where an older version's codes are told from today's."""
    signed = moment.format.signed
    if isinstance(given := saved[key], Stored):
        format, saved = given.format, given.as_state(key)
    else:
        format = moment.format_of(saved[key], version) if key + SCALES in saved else Float32(signed)
    fields = moment.fields(key, format)
    if isinstance(given, Stored):
        fields[key] = fields[key]._replace(dtype=given.values.dtype)
    values, *scales = (_own_part(slot, name, field, saved[name]) for name, field in fields.items())
    if isinstance(part := moment.part(slot.param), Tile) and scales:
        return tiles.as_live(slot.param, Stored(format, values, scales[0]))
    elements = own_elements(part, moment.shape)
    blocks = blocks_of(format, elements)
    return Stored(format, values, scales[0][blocks.start : blocks.stop] if scales else torch.empty(0), elements.start)


def _own_part(slot: Slot, key: str, field: Field, value: Any) -> Tensor:
    subject = f"the saved {key} of {slot.name}"
    if not isinstance(value, Tensor) or value.shape != field.shape or value.dtype != field.dtype:
        raise ValueError(f"{subject} is {described(value)}, not {field.dtype} of shape {field.shape}")
    if field.cut is not None and is_dtensor(value):
        value = value.full_tensor()  # type: ignore[attr-defined]
    part, shard = local(value).detach(), field.part(slot.param)
    # What every process has whole, every process checks whole, or some would go on to the next exchange alone.
    least, most = map(float, part.aminmax()) if part.numel() else (0, 0)  # `isfinite` would take memory.
    if shard is not None and not is_dtensor(value):
        part = tiles.own_tile(slot.param, part) if isinstance(shard, Tile) else part[shard.rows(field.shape[0])]
    is_misplaced = isinstance(shard, Tile) and is_misplaced_for(slot.param, value)
    if is_misplaced or part.shape != field.own_shape(slot.param):
        raise ValueError(f"{subject} is sharded another way; use torch.distributed.checkpoint")
    if not math.isfinite(least) or not math.isfinite(most):
        raise ValueError(f"{subject} is not finite")
    if least < 0 and not field.signed:
        raise ValueError(f"{subject} has negative entries")
    return part
