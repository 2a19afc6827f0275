"""AdamW inside a projection, for the tables beside projected Muon. Unlike GaLore's, its moments follow the basis.

A rare token's row has a gradient in few steps, and its momentum carries that for ten more. Left in an old basis, it
would push the row in directions that the gradient never had, at whatever size the old second moments allow.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from altopt.kernels.codec import BLOCK_SIZE
from altopt.kernels.precision import full_precision
from altopt.low_rank.geometry import projected_geometry
from altopt.low_rank.refresh import Turn, keep_for_undo
from altopt.low_rank.tiling import tiling_of
from altopt.optim.formats.base import Float32
from altopt.optim.formats.coded import EightBit
from altopt.optim.formats.stored import SCALES, Stored
from altopt.optim.shards import own_elements

_MOMENTS = "exp_avg", "exp_avg_sq"
_SMALLEST_SLAB = 1 << 18


def turn_tables(turns: Sequence[Turn], undo: ExitStack) -> None:
    keys = [*_MOMENTS, *(key + SCALES for key in _MOMENTS)]
    keep_for_undo([each.state[key] for each in turns for key in keys if key in each.state], undo)
    for each in turns:
        with full_precision(each.matrix.device):
            _multiply(each, _MOMENTS[0], each.matrix)
            _multiply(each, _MOMENTS[1], _for_variances(each.matrix))


def _for_variances(turn: Tensor) -> Tensor:
    """What a new direction has outside the old basis gets the mean variance of that basis's weaker half."""
    shares, rank = turn.square(), turn.shape[-1]
    shares[..., rank // 2 :, :] += (1 - shares.sum(-2, keepdim=True)).clamp_(min=0) / (rank - rank // 2)
    return shares


def _multiply(turn: Turn, key: str, matrix: Tensor) -> None:
    """Slabs end on the edges of blocks, which are counted over the whole tensor."""
    values, shape = turn.state[key], projected_geometry(turn.slot).projected_shape
    format = (EightBit if values.dtype is torch.uint8 else Float32)(signed=key == _MOMENTS[0])
    own, row = own_elements(tiling_of(turn.slot).thin.cut, shape), math.prod(shape[1:])
    stored = Stored(format, values, turn.state.get(key + SCALES, values.new_empty(0)), own.start)
    size = math.ceil(max(_SMALLEST_SLAB, len(own) / 8) / (BLOCK_SIZE * row)) * BLOCK_SIZE * row
    for first in range(own.start - own.start % size, own.stop, size) if own else ():
        slab = stored.part(elements := range(max(first, own.start), min(first + size, own.stop)))
        experts = slice((elements.start - own.start) // row, (elements.stop - own.start) // row)
        turned = slab.decoded().view(-1, *shape[1:]) @ (matrix[experts] if matrix.ndim > 2 else matrix)
        slab.overwrite(turned.flatten())
