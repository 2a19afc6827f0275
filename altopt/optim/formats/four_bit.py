"""Half a byte for each value of a signed moment."""

import torch
from torch import Tensor

from altopt.kernels import nibbles
from altopt.optim.formats.base import Format


class FourBit(Format):
    """The codes of `kernels/nibbles.py`."""

    dtype = torch.uint8
    block = nibbles.BLOCK_SIZE
    packing = 2

    def decode(self, values: Tensor, scales: Tensor) -> Tensor:
        return nibbles.decode(values, scales)

    def encode(self, moment: Tensor, scales: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return nibbles.encode(moment, absmax=scales)
