"""What the defaults depend on, read from a model's weights."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from altopt.local.pieces import Pieces, evaluating

_TRAINED_PEAK = 1.5
_MOST_ROWS, _ITERATIONS = 2048, 8


class Traits(NamedTuple):
    """These describe a language model."""

    width: int
    blocks: int
    head_in_blocks: int
    """How many whole blocks have no more weights than the head."""
    input_size: float
    """The root mean square of the first block's input."""
    is_pretrained: bool


def read_traits(pieces: Pieces) -> Traits:
    last_block, head = list(pieces.blocks[-1].parameters()), pieces.output_layer.weight
    with evaluating(pieces.model), torch.autocast(pieces.device.type, enabled=False):
        input_size = pieces.start(pieces.probe(), None)[0].float().square().mean().sqrt().item()
        # Either may be new, or quantized. One trained matrix is enough, since too low a rate does less harm.
        matrices = [head, *sorted(last_block, key=Tensor.numel)[-1:]]
        is_pretrained = any(_is_trained(each) for each in matrices if each.is_floating_point() and each.ndim > 1)
    head_in_blocks = pieces.classes * pieces.widths[-1] // max(1, sum(map(Tensor.numel, last_block)))
    return Traits(pieces.widths[-1], len(pieces.blocks), head_in_blocks, input_size, is_pretrained)


def _is_trained(weight: Tensor) -> bool:
    """Whether one direction stands out. A model's name and flags do not tell where its weights came from.

    The top singular value of a random m-by-n matrix is close to `(√m + √n)` times the deviation of its entries,
    whatever their size and distribution. Training raises it far above that.
    """
    rows = weight.flatten(0, -2)
    rows = rows[:: math.ceil(len(rows) / _MOST_ROWS)].float()
    rows = rows - rows.mean()
    rows /= rows.square().mean().sqrt().clamp(min=1e-20) * sum(map(math.sqrt, rows.shape))
    direction = rows[rows.norm(dim=1).argmax()]
    for _ in range(_ITERATIONS):
        direction = torch.nn.functional.normalize(rows @ direction @ rows, dim=0)
    return bool((rows @ direction).norm() > _TRAINED_PEAK)
