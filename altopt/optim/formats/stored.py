"""A moment's tensors, or a shard's part of them.

Blocks are counted over the whole tensor, so saved state has one layout for any number of processes. Where a shard's
edge cuts a block, each side keeps its own scale while it runs.
"""

import math
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from altopt.kernels.codec import block_count
from altopt.optim.formats.base import Format
from altopt.optim.shards import Cut, Shard

SCALES = "_absmax"
"""Added to a moment's state key, it gives the key of the scales."""
_SLAB_UNIT = 1 << 16
"""A multiple of every format's block."""


def blocks_of(format: Format, elements: range) -> range:
    """The blocks that these elements reach into."""
    if not (elements and format.block):
        return range(0)
    return range(elements.start // format.block, block_count(elements.stop, format.block))


class Stored(NamedTuple):
    format: Format
    values: Tensor
    scales: Tensor
    """It is empty if the format has no scales."""
    start: int = 0
    """The row-major index of the first value in the whole tensor."""

    @staticmethod
    def zeros(format: Format, shape: tuple[int, ...], start: int, device: torch.device) -> "Stored":
        blocks = blocks_of(format, range(start, start + math.prod(shape)))
        scales = torch.zeros(len(blocks), dtype=torch.float32, device=device)
        return Stored(format, torch.zeros(format.stored_shape(shape), dtype=format.dtype, device=device), scales, start)

    @property
    def elements(self) -> range:
        return range(self.start, self.start + self.values.numel() * self.format.packing)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the moment itself, which packing does not change."""
        return (*self.values.shape[:-1], self.values.shape[-1] * self.format.packing) if self.values.ndim else ()

    def as_state(self, key: str) -> dict[str, Tensor]:
        return {key: self.values, key + SCALES: self.scales} if self.format.block else {key: self.values}

    def decoded(self) -> Tensor:
        moment = self.format.decode(pad(self.values.reshape(-1), (self._lead // self.format.packing, 0)), self.scales)
        return moment[self._lead :].view(self.shape)

    def converted(self, format: Format, device: torch.device) -> "Stored":
        """A contiguous copy. It goes slab by slab, so that it takes little memory beside the two."""
        copy = Stored.zeros(format, self.shape, self.start, device)
        if format == self.format:
            copy.values.copy_(self.values)
            copy.scales.copy_(self.scales)
        elif self.elements:
            flat, stop = self._replace(values=self.values.reshape(-1)), self.elements.stop
            size = block_count(len(self.elements) // 64 + 1, _SLAB_UNIT) * _SLAB_UNIT
            for first in range(self.start - self.start % size, stop, size):
                slab = range(max(first, self.start), min(first + size, stop))
                copy.part(slab).overwrite(flat.part(slab).decoded().to(device))
        return copy

    def with_whole_scales(self, shard: Shard | Cut, size: int, device: torch.device) -> "Stored":
        """The shard as it is saved, with the scales of all shards. The halves of a cut block take the larger one."""
        block, elements = self.format.block, self.elements
        if not block:
            return self
        own = blocks_of(self.format, elements)
        whole = torch.zeros(block_count(size, block), dtype=torch.float32, device=device)
        whole[own.start : own.stop] = self.scales
        for group in shard.groups:
            dist.all_reduce(whole, dist.ReduceOp.MAX, group=group)
        whole = whole.to(self.scales.device)
        if not elements or not (elements.start % block or (elements.stop % block and elements.stop < size)):
            return self._replace(scales=whole)
        saved = self._replace(values=self.values.clone(), scales=whole[own.start : own.stop])
        for edge in {own[0], own[-1]}:
            cut = range(max(edge * block, elements.start), min((edge + 1) * block, elements.stop))
            saved.part(cut).overwrite(self.part(cut).decoded(), keep_scales=True)
        return saved._replace(scales=whole)

    @property
    def _lead(self) -> int:
        """How far into its block the first value lies."""
        return self.start % self.format.block if self.format.block and self.elements else 0

    def part(self, elements: range) -> "Stored":
        """A flat view of these elements of the whole tensor."""
        first, blocks = blocks_of(self.format, self.elements).start, blocks_of(self.format, elements)
        start, stop = ((end - self.start) // self.format.packing for end in (elements.start, elements.stop))
        values = self.values.view(-1)[start:stop]
        return Stored(self.format, values, self.scales[blocks.start - first : blocks.stop - first], elements.start)

    def overwrite(self, moment: Tensor, keep_scales: bool = False) -> None:
        values, scales = self.format.encode(pad(moment, (self._lead, 0)), self.scales if keep_scales else None)
        self.values.copy_(values[self._lead // self.format.packing :])
        if not keep_scales:
            self.scales.copy_(scales)
