"""The head's loss and gradients. The logits are taken in chunks, so a large vocabulary's never all exist at once."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from altopt.local.pieces import Pieces
from altopt.local.runtime import Runtime
from altopt.local.task import IGNORED, Batch

_MOST_LOGITS = 1 << 24


def backward_from_head(pieces: Pieces, runtime: Runtime, hidden: Tensor, batch: Batch) -> Tensor:
    """Backpropagate the mean cross-entropy, and return it. It is 0 if every label is ignored."""
    losses, grads = [], []
    for rows, targets in _chunks(pieces, hidden, batch):
        rows.requires_grad_(hidden.requires_grad)
        with runtime.autocast():
            loss = functional.cross_entropy(pieces.logits(rows).float(), targets, reduction="sum")
        runtime.backward(loss := loss / batch.labelled.clamp(min=1))
        losses.append(loss.detach())
        grads += [] if rows.grad is None else [rows.grad]
    if grads:
        hidden.backward(_joined(grads).view(hidden.shape))  # They have the loss scale already.
    return torch.stack(losses).sum()


def gradient_if_read_directly(pieces: Pieces, runtime: Runtime, hidden: Tensor, batch: Batch) -> Tensor:
    """What a block's output would get if the head read it, in fp32. The head's weights get no gradient."""
    grads: list[Tensor] = []
    for rows, targets in _chunks(pieces, hidden, batch):
        with runtime.autocast():
            logits = pieces.logits(rows.requires_grad_())
        # The cross-entropy's own gradient needs no graph. It is weighted last, or it would underflow fp16.
        at_logits, labels = logits.detach().softmax(1, dtype=torch.float32), targets.clamp(min=0)[:, None]
        at_logits.scatter_add_(1, labels, torch.full_like(labels, -1, dtype=torch.float32))
        grads += torch.autograd.grad(logits, rows, at_logits.to(logits.dtype))
    weights = (batch.targets != IGNORED) / batch.labelled.clamp(min=1)
    return _joined(grads).float().flatten(1).mul_(weights.reshape(-1, 1)).view(hidden.shape)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)


def _chunks(pieces: Pieces, hidden: Tensor, batch: Batch) -> Iterator[tuple[Tensor, Tensor]]:
    count = -(-batch.targets.numel() * pieces.classes // _MOST_LOGITS)
    by_target = hidden.flatten(0, batch.targets.ndim - 1)
    for rows, targets in zip(by_target.chunk(count), batch.targets.flatten().chunk(count), strict=True):
        yield rows.detach(), targets
