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
PROBE_LENGTH = 8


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

    def probe(self) -> Tensor:
        """A short row of tokens, on which to try a language model."""
        length = int(min(PROBE_LENGTH, self.max_length))
        return torch.arange(length, device=self.device)[None] * self.input_vocabulary // length

    def as_rows(self, block: int, output: Tensor) -> Tensor:
        """A view of that block's output whose last axis is the channels."""
        return output

    def differ(self, found: Tensor, expected: Tensor) -> bool:
        """Whether two sets of logits differ by more than rounding."""
        tolerance = 1e-4 if self.output_layer.weight.dtype == torch.float32 else 2e-2
        return not (found - expected).norm() <= tolerance * expected.norm()


class NanoGPT(Pieces):
    """Training never calls the model's own `forward`, and it need have none."""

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
        with evaluating(model):
            self._check_against_its_forward()

    def start(self, inputs: Tensor, mask: Tensor | None) -> tuple[Tensor, list[Block]]:
        tokens, positions, drop = self.inputs
        hidden = drop(tokens(inputs) + positions(torch.arange(inputs.shape[1], device=inputs.device)))
        return hidden, [functools.partial(run_block, block, block) for block in self.blocks]

    def _check_against_its_forward(self) -> None:
        ids = self.probe()
        try:
            own = first_of(type(self.model).forward(self.model, ids))
        except (NotImplementedError, TypeError):  # It has no `forward` that takes tokens alone.
            return
        if isinstance(own, Tensor) and own.ndim == 3 and own.shape[-1] == self.classes:
            hidden, blocks = self.start(ids, None)
            ours = self.logits(in_turn(blocks, hidden))
            if self.differ(ours[:, -1].log_softmax(1), own[:, -1].log_softmax(1)):  # nanoGPT gives only the last.
                raise refusal(self.model, "run one after the other, they do not give its own logits")


def in_turn(calls: Sequence[Block], hidden: Tensor) -> Tensor:
    for call in calls:
        hidden = call(hidden)
    return hidden


def writable(hidden: Tensor) -> Tensor:
    """What comes next may work in place, which autograd refuses on a leaf, and which would spoil a kept output."""
    return hidden.clone() if hidden.requires_grad else hidden


def first_of(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) else output


def refusal(model: nn.Module, reason: str) -> ValueError:
    return ValueError(f"{type(model).__name__} cannot be cut into blocks: {reason}")


def run_block(block: nn.Module, call: Block, hidden: Tensor) -> Tensor:
    """Run a decoder's block. Reentrant checkpointing gives its weights a gradient only if its input has one."""
    if not hidden.requires_grad and torch.is_grad_enabled() and any(p.requires_grad for p in block.parameters()):
        hidden = writable(hidden.detach().requires_grad_())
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
    """The model runs without gradients, dropout or changes to its running statistics."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True
