"""Adam's moments in an optimizer's state: their keys, their two widths, and their blocks under sharding.

Blocks of 8-bit values are counted over the whole tensor, so saved state has one layout for any number of processes.
Where a shard's edge cuts a block, each side keeps its own absolute maximum while it runs.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from altopt.kernels.codec import dequantize, quantize, rescale_block
from altopt.kernels.jobs.adam import BLOCK_SIZE, Moments, block_count
from altopt.optim.shards import Shard, own_elements
from altopt.optim.slots import Field, Layout

MOMENT_KEYS = ("exp_avg", "exp_avg_sq", "exp_avg_absmax", "exp_avg_sq_absmax")
_CODES_ABSMAX_SIGNED = (("exp_avg", "exp_avg_absmax", True), ("exp_avg_sq", "exp_avg_sq_absmax", False))


def moment_layout(shape: tuple[int, ...], quantized: bool) -> Layout:
    values = Field(shape, torch.uint8 if quantized else torch.float32, split=True)
    absmax = Field((block_count(math.prod(shape)),))
    return dict(zip(MOMENT_KEYS, [values, values, absmax, absmax] if quantized else [values, values], strict=False))


def is_quantized(state: Mapping[str, Any]) -> bool:
    return "exp_avg_absmax" in state


def moments_in(state: dict[str, Any]) -> Moments:
    return Moments(state["exp_avg"], state["exp_avg_sq"], state.get("exp_avg_absmax"), state.get("exp_avg_sq_absmax"))


def blocks_of(elements: range) -> slice:
    """The blocks that these elements reach into."""
    return slice(elements.start // BLOCK_SIZE, block_count(elements.stop)) if elements else slice(0, 0)


def keep_own_blocks(state: dict[str, Any], elements: range) -> None:
    """Cut the whole tensor's absolute maxima down to those of a shard."""
    for _, absmax, _ in _CODES_ABSMAX_SIGNED if is_quantized(state) else ():
        state[absmax] = state[absmax][blocks_of(elements)].clone()


def with_whole_blocks(
    state: dict[str, Any], shard: Shard, shape: tuple[int, ...], device: torch.device
) -> dict[str, Any]:
    """A shard's state with the absolute maxima of all shards. The halves of a cut block take the larger one."""
    saved, elements = dict(state), own_elements(shard, shape)
    blocks = blocks_of(elements)
    is_cut = elements.start % BLOCK_SIZE or (elements.stop % BLOCK_SIZE and elements.stop < math.prod(shape))
    for codes, absmax, signed in _CODES_ABSMAX_SIGNED:
        whole = torch.zeros(block_count(math.prod(shape)), dtype=torch.float32, device=device)
        whole[blocks] = state[absmax]
        dist.all_reduce(whole, dist.ReduceOp.MAX, group=shard.group)
        saved[absmax] = whole = whole.to(state[absmax].device)
        if not (elements and is_cut):
            continue
        saved[codes] = state[codes].clone()
        for block in {blocks.start, blocks.stop - 1}:
            first = block * BLOCK_SIZE - elements.start
            part = saved[codes].view(-1)[max(first, 0) : first + BLOCK_SIZE]
            own = state[absmax][block - blocks.start]
            part.copy_(rescale_block(part, own.view(1), whole[block], signed=signed))
    return saved


def set_width(state: dict[str, Any], quantized: bool, start: int) -> None:
    """Convert the moments to 8 bits or to fp32, unless they are so already."""
    for key, absmax, signed in _CODES_ABSMAX_SIGNED if quantized != is_quantized(state) else ():
        if quantized:
            state[key], state[absmax] = quantize(state[key], start, signed=signed)
        else:
            state[key] = dequantize(state[key], state.pop(absmax), start, signed=signed)
