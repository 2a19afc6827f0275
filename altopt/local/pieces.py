"""What both methods take a model to be: an input stage, blocks and a head."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from altopt._compat import BatchNorm

Block = Callable[[Tensor], Tensor]
NANO_PARTS = ("wte", "wpe", "drop", "h", "ln_f")


class Pieces:
    """`start`, each of its calls in turn, and then `logits` give the model's own logits."""

    max_length: float = math.inf
    """The most tokens in a row."""
    input_vocabulary = 0

    def __init__(
        self,
        model: Any,
        inputs: Sequence[nn.Module],
        blocks: Sequence[nn.Module],
        head: Sequence[nn.Module],
        output_layer: nn.Module,
    ) -> None:
        if not blocks:
            raise ValueError(f"{type(model).__name__} has no blocks")
        self.model, self.inputs, self.blocks, self.head = model, list(inputs), list(blocks), list(head)
        self.output_layer: Any = output_layer
        """The head's last product, whose weight has a row for each class or token."""
        self.widths: list[int] = []
        """The channels of each block's output."""
        self.classes = 0
        """The number of logits."""

    @property
    def device(self) -> torch.device:
        return self.output_layer.weight.device

    def start(self, inputs: Tensor, mask: Tensor | None) -> tuple[Tensor, list[Block]]:
        """The first block's input, and each block as a function of the hidden states alone, for this batch."""
        raise NotImplementedError

    def logits(self, hidden: Tensor) -> Tensor:
        """`hidden` has one entry along its first axis for each label."""
        return in_turn(self.head, hidden)

    def as_rows(self, block: int, output: Tensor) -> Tensor:
        """A view of that block's output whose last axis is the channels."""
        return output


class NanoGPT(Pieces):
    """Its own `forward` is never called, and it need have none."""

    def __init__(self, model: Any) -> None:
        body = model if hasattr(model, "wte") else model.transformer
        owners = dict.fromkeys(NANO_PARTS, body) | {"lm_head": model}
        if missing := [part for part, owner in owners.items() if not isinstance(getattr(owner, part, None), nn.Module)]:
            raise ValueError(
                f"{type(model).__name__} has no module {', '.join(missing)}; a nanoGPT-like model needs it"
            )
        super().__init__(model, [body.wte, body.wpe, body.drop], body.h, [body.ln_f, model.lm_head], model.lm_head)
        self.input_vocabulary, self.max_length = len(table_of(body.wte, "wte")), len(table_of(body.wpe, "wpe"))
        self.classes, width = table_of(model.lm_head, "lm_head").shape
        self.widths = [width] * len(self.blocks)

    def start(self, inputs: Tensor, mask: Tensor | None) -> tuple[Tensor, list[Block]]:
        tokens, positions, drop = self.inputs
        hidden = drop(tokens(inputs) + positions(torch.arange(inputs.shape[1], device=inputs.device)))
        return hidden, [functools.partial(run_block, block, block) for block in self.blocks]


def in_turn(calls: Sequence[Block], hidden: Tensor) -> Tensor:
    for call in calls:
        hidden = call(hidden)
    return hidden


def run_block(block: nn.Module, call: Block, hidden: Tensor) -> Tensor:
    """For a language model's blocks."""
    if not hidden.requires_grad and torch.is_grad_enabled() and any(p.requires_grad for p in block.parameters()):
        hidden = hidden.detach().requires_grad_()  # Or reentrant checkpointing would give the weights no gradient.
    output = call(hidden)
    if not isinstance(output, Tensor) or output.shape != hidden.shape:
        raise ValueError(f"a block must return one tensor of its input's shape, and {type(block).__name__} does not")
    return output


def table_of(module: nn.Module, name: str) -> Tensor:
    weight = getattr(module, "weight", None)
    if not isinstance(weight, Tensor) or weight.ndim != 2:
        raise ValueError(f"{name} must have a weight matrix, and {type(module).__name__} has none")
    return weight


def standardised(rows: Tensor) -> Tensor:
    return nn.functional.layer_norm(rows.float(), rows.shape[1:], eps=1e-12)


@contextlib.contextmanager
def running_statistics_kept(modules: Sequence[nn.Module]) -> Iterator[None]:
    norms = [each for module in modules for each in module.modules() if isinstance(each, BatchNorm)]
    saved = [(buffer, buffer.clone()) for norm in norms for buffer in norm.buffers()]
    try:
        yield
    finally:
        for buffer, value in saved:
            buffer.copy_(value)


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Without gradients, dropout or changes to running statistics."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True
