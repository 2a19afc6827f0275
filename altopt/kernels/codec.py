"""Converting stored moments between 8 bits and fp32, outside a step. Rounding is to nearest, on any device.

`start` is the index of the first value in the whole tensor: a shard may begin inside a block.
"""

import torch
from torch import Tensor

from altopt.kernels.jobs.adam import BLOCK_SIZE
from altopt.kernels.reference.codec import decode, encode, encode_scaled


def quantize(values: Tensor, start: int = 0, *, signed: bool) -> tuple[Tensor, Tensor]:
    """The codes, and the absolute maximum of each block that the values reach into."""
    lead = start % BLOCK_SIZE if values.numel() else 0
    codes, absmax = encode(torch.nn.functional.pad(values.flatten(), (lead, 0)), signed=signed)
    return codes[lead:].clone().view(values.shape), absmax


def dequantize(codes: Tensor, absmax: Tensor, start: int = 0, *, signed: bool) -> Tensor:
    lead = start % BLOCK_SIZE if codes.numel() else 0
    return decode(torch.nn.functional.pad(codes.flatten(), (lead, 0)), absmax, signed=signed)[lead:].view(codes.shape)


def rescale_block(codes: Tensor, absmax: Tensor, larger_absmax: Tensor, *, signed: bool) -> Tensor:
    """The codes of (part of) one block, under a larger absolute maximum."""
    fractions = decode(codes, torch.ones_like(absmax), signed=signed)
    shrink = torch.where(larger_absmax > 0, absmax / larger_absmax, 1.0)
    return encode_scaled(fractions * shrink, 0.5, signed=signed, positive=fractions > 0)
