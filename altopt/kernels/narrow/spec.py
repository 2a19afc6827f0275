"""A matrix as codes of 4 or 8 bits. These run at once on real tensors, with no plan, as a layer's product does.

Each row is cut into blocks, the last of which is padded with zeros. A block's scale is its largest magnitude, which the
matrix's own dtype holds exactly. Four bits are bitsandbytes' NF4, with the first of two codes in a byte's high half.
Eight bits are a signed count of 127ths.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from altopt.kernels.backends import Backend
from altopt.kernels.operation import Operation
from altopt.kernels.tensors import check_addressable, check_tensor

BITS, BLOCK = (4, 8), 64
SMALLEST_SCALE = 1e-37
"""A block with a smaller scale counts as zeros, since the scale's reciprocal could overflow."""
NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
"""Quantiles of the normal distribution, from Dettmers et al., "QLoRA" (2023)."""
_MOST_BLOCKS = 1 << 25  # The GPU's kernels count in 32 bits.
_ENCODE, _DECODE = Operation("narrow", "encode"), Operation("narrow", "decode")


class Codes(NamedTuple):
    """Both have a row for each of the matrix's."""

    packed: Tensor
    scales: Tensor

    @staticmethod
    def empty(height: int, width: int, bits: int, dtype: torch.dtype, device: torch.device) -> "Codes":
        blocks = -(-width // BLOCK)
        packed = torch.empty(height, blocks * BLOCK * bits // 8, dtype=torch.uint8, device=device)
        return Codes(packed, torch.empty(height, blocks, dtype=dtype, device=device))

    @property
    def bits(self) -> int:
        return 8 * self.packed.shape[1] // (BLOCK * self.scales.shape[1])

    def rows(self, rows: slice | Tensor) -> "Codes":
        return Codes(self.packed[rows], self.scales[rows])


def encode(backend: Backend, values: Tensor, codes: Codes) -> None:
    """Fill `codes` with those nearest to `values`, which must be finite, and of the scales' dtype."""
    if _check(values, codes, values.dtype):
        backend.implementation(_ENCODE.family, _ENCODE.name)[1](values, codes)


def decode(backend: Backend, codes: Codes, gain: float, values: Tensor) -> None:
    """Fill `values` with `gain` times what the codes stand for."""
    if _check(values, codes, None):
        backend.implementation(_DECODE.family, _DECODE.name)[1](codes, gain, values)


def _check(values: Tensor, codes: Codes, scales_dtype: torch.dtype | None) -> bool:
    """Returns whether there is anything to do."""
    height, width = values.shape
    blocks = -(-width // BLOCK)
    if not 0 < blocks * max(1, height) <= _MOST_BLOCKS or (bits := codes.bits) not in BITS:
        raise ValueError(f"values of shape {(height, width)} cannot have codes of shape {tuple(codes.packed.shape)}")
    check_tensor("the values", values, (height, width))
    check_tensor("the codes", codes.packed, (height, blocks * BLOCK * bits // 8), torch.uint8)
    check_tensor("the scales", codes.scales, (height, blocks), scales_dtype)
    for name, tensor in (("the values", values), ("the codes", codes.packed), ("the scales", codes.scales)):
        check_addressable(name, tensor)
        if tensor.device != values.device:
            raise ValueError(f"{name} are on {tensor.device}, not {values.device}")
    return height > 0
