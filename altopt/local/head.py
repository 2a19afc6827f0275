"""The head's loss and gradients. They come from the fused head, so a large vocabulary's logits never exist."""

import torch
from torch import Tensor
from torch.nn import functional

from altopt.head.logits import deferring
from altopt.head.operands import Deferral
from altopt.local.pieces import Pieces
from altopt.local.runtime import Runtime
from altopt.local.task import IGNORED, Batch


def backward_from_head(pieces: Pieces, runtime: Runtime, hidden: Tensor, batch: Batch) -> Tensor:
    """Backpropagate the mean cross-entropy, and return it. It is 0 if every label is ignored."""
    loss = _summed_loss(pieces, runtime, hidden, batch, is_frozen=False) / batch.labelled.clamp(min=1)
    runtime.backward(loss)
    return loss.detach()


def gradient_if_read_directly(pieces: Pieces, runtime: Runtime, hidden: Tensor, batch: Batch) -> Tensor:
    """What a block's output would get if the head read it, in fp32. The head's weights get no gradient."""
    hidden = hidden.detach().requires_grad_()
    [grad] = torch.autograd.grad(_summed_loss(pieces, runtime, hidden, batch, is_frozen=True), hidden)
    return grad.float() / batch.labelled.clamp(min=1)  # It is divided last, or it would underflow fp16.


def _summed_loss(pieces: Pieces, runtime: Runtime, hidden: Tensor, batch: Batch, *, is_frozen: bool) -> Tensor:
    deferral = Deferral(runtime.backend, is_frozen, checks_labels=False)  # The task has checked them.
    with runtime.autocast(), deferring(pieces.output_layer, deferral):
        logits = pieces.logits(hidden.flatten(0, batch.targets.ndim - 1))
        return functional.cross_entropy(logits.float(), batch.targets.flatten(), ignore_index=IGNORED, reduction="sum")
