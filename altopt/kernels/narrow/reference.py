"""The oracle."""

import torch
from torch import Tensor
from torch.nn import functional

from altopt.kernels.narrow.spec import BLOCK, NF4, SMALLEST_SCALE, Codes
from altopt.kernels.slabs import matrix_slabs, slab_size


def encode(values: Tensor, codes: Codes) -> None:
    levels = torch.tensor(NF4, dtype=torch.float32, device=values.device)
    for _, rows in matrix_slabs((1, *values.shape), slab_size([values])):
        blocks = functional.pad(values[rows].float(), (0, -values.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
        codes.scales[rows] = scales = blocks.abs().amax(2)
        shares = (blocks * torch.where(scales < SMALLEST_SCALE, 0.0, 1 / scales)[..., None]).flatten(1)
        if codes.bits == 8:
            codes.packed[rows] = (127 * shares).round().to(torch.int8).view(torch.uint8)
        else:
            nearest = torch.bucketize(shares, (levels[:-1] + levels[1:]) / 2, out_int32=True)
            codes.packed[rows] = nearest[:, ::2] << 4 | nearest[:, 1::2]


def decode(codes: Codes, gain: float, values: Tensor) -> None:
    levels = torch.tensor(NF4, dtype=torch.float32, device=values.device)
    for _, rows in matrix_slabs((1, *values.shape), slab_size([values])):
        packed, scales = codes.rows(rows)
        if codes.bits == 8:
            shares, unit = packed.view(torch.int8).float(), gain / 127
        else:
            shares, unit = levels[torch.stack([packed >> 4, packed & 15], 2).flatten(1).int()], gain
        blocks = shares.unflatten(1, (-1, BLOCK)) * (scales.float() * unit)[..., None]
        values[rows] = blocks.flatten(1)[:, : values.shape[1]]
