"""The pieces of an `nn.Sequential` classifier."""

from typing import Any

from torch import Tensor, nn

from altopt._compat import Convolution
from altopt.local.pieces import Block, Pieces, in_turn, writable


class SequentialPieces(Pieces):
    """The last child is the head. Each other child that is or holds a linear layer or a convolution begins a block."""

    def __init__(self, model: nn.Sequential) -> None:
        if any(map(nn.parameter.is_lazy, model.parameters())):
            raise ValueError("the model has lazy layers whose sizes are not known yet; call it once first")
        if not len(model) or not _products(model[-1]):
            found = type(model[-1]).__name__ if len(model) else "missing"
            raise ValueError(
                f"the last child must be the head, and hold a linear layer or a convolution; it is {found}. "
                "A softmax can be left out, since the loss has its own"
            )
        *children, head = model
        runs: list[list[nn.Module]] = [[]]
        for child in children:
            runs += [[]] if _products(child) else []
            runs[-1].append(child)
        if len(runs) == 1:
            raise ValueError("the Sequential has no blocks: it needs a linear layer or a convolution before its head")
        super().__init__(model, runs[0], [nn.Sequential(*run) for run in runs[1:]], [head], _products(head)[-1])
        last_products = [_products(block)[-1] for block in self.blocks]
        self.widths, self.classes = list(map(_outputs, last_products)), _outputs(self.output_layer)
        self._channels_first = [isinstance(product, Convolution) for product in last_products]
        self.first_product = _products(self.blocks[0])[0]

    def start(self, inputs: Tensor, mask: Tensor | None) -> tuple[Tensor, list[Block]]:
        return in_turn(self.inputs, inputs), list(self.blocks)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head[0](writable(hidden))

    def as_rows(self, block: int, output: Tensor) -> Tensor:
        width = self.widths[block]
        if output[0].numel() % width:
            raise ValueError(f"block {block} gives {output[0].numel()} values, no multiple of its {width} channels")
        if self._channels_first[block]:  # Pooling and flattening keep them first.
            return output.reshape(len(output), width, -1).mT
        return output.reshape(len(output), -1, width)


def _products(module: nn.Module) -> list[Any]:
    return [each for each in module.modules() if isinstance(each, nn.Linear | Convolution)]


def _outputs(product: Any) -> int:
    return product.out_features if isinstance(product, nn.Linear) else product.out_channels
