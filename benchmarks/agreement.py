"""Whether a backend's results agree with the oracle's, and with its own when it repeats the work."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

TILE = 64


def errors(found: Sequence[Tensor], expected: Sequence[Tensor]) -> tuple[float, float]:
    """The relative errors of the worst matrix and of the worst tile; NaN if an entry is.

    A race may spoil one tile in thousands, which the error of the whole matrix would hide.
    """
    wholes, tiles = [], []
    for ours, theirs in zip(found, expected, strict=True):
        wrong, right = (ours.float() - theirs.float()).square()[None], theirs.float().square()[None]
        tile = [min(TILE, side) for side in ours.shape]
        wholes.append(wrong.sum() / right.sum())
        tiles.append((avg_pool2d(wrong, tile, ceil_mode=True) / avg_pool2d(right, tile, ceil_mode=True)).max())
    return float(torch.stack(wholes).max().sqrt()), float(torch.stack(tiles).max().sqrt())


def bits(tensors: Sequence[Tensor]) -> Tensor:
    """All their bytes in a row, so that one comparison serves."""
    return torch.cat([tensor.reshape(-1).view(torch.uint8).to(tensors[0].device) for tensor in tensors])
