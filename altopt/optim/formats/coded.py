"""Today's 8-bit and 4-bit codes, and the tables of format version 1 and bitsandbytes, which are only read."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from altopt.kernels import codec, nibbles
from altopt.optim.formats.base import Format


class EightBit(Format):
    """The codes of `kernels/codec.py`."""

    dtype = torch.uint8
    block = codec.BLOCK_SIZE

    def decode(self, values: Tensor, scales: Tensor) -> Tensor:
        return codec.decode(values, scales, signed=self.signed)

    def encode(self, moment: Tensor, scales: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return codec.encode(moment, absmax=scales, signed=self.signed)


class FourBit(Format):
    """The codes of `kernels/nibbles.py`, which are only for a signed moment."""

    dtype = torch.uint8
    block = nibbles.BLOCK_SIZE
    packing = 2

    def decode(self, values: Tensor, scales: Tensor) -> Tensor:
        return nibbles.decode(values, scales)

    def encode(self, moment: Tensor, scales: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return nibbles.encode(moment, absmax=scales)


@dataclass(frozen=True)
class CodeTable(Format):
    """A byte indexes a table of 256 fractions of its block's scale."""

    table: tuple[float, ...]
    block: int = codec.BLOCK_SIZE
    dtype = torch.uint8

    def decode(self, values: Tensor, scales: Tensor) -> Tensor:
        table = torch.tensor(self.table, dtype=torch.float32, device=values.device)
        return table[values.int()] * codec.by_element(scales, values, self.block)


@functools.cache
def eight_bit_of_version(version: int, signed: bool) -> Format:
    """Version 1 has 0, 1, and seven decades that each hold twice as many values as the one below.

    A decade's values are the midpoints of equal cells. The signed table has their negatives too, but not −1.
    """
    if version > 1:
        return EightBit(signed)
    magnitudes = []
    for decade in range(7):
        cells = 2**decade if signed else 2 ** (decade + 1)
        magnitudes += [10.0 ** (decade - 6) * (0.1 + 0.9 * (cell + 0.5) / cells) for cell in range(cells)]
    negatives = [-magnitude for magnitude in reversed(magnitudes)] if signed else []
    return CodeTable(signed, (*negatives, 0.0, *magnitudes, 1.0))
