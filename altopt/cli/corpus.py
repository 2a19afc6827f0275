"""The batches of a run, and the loss on them."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from altopt.head.handle import fused_heads_in
from altopt.head.logits import deferring
from altopt.head.operands import Deferral
from altopt.models.kinds import output_embeddings

NOTHING = -100
"""This stands in a row for the label of a token that is not scored, and for padding."""
HELD_OUT_EVERY, HELD_OUT_BATCHES = 10, 8


class Batch(NamedTuple):
    ids: Tensor
    labels: Tensor
    """The labels are not shifted."""
    scored: int
    mask: Tensor | None = None
    """Padding is on the right, where a causal model's scored tokens do not see it."""


def summed_loss(model: nn.Module, ids: Tensor, labels: Tensor) -> Tensor:
    """The cross-entropy of each next token that has a label."""
    with ExitStack() as undo:
        # Not every family shifts its labels, so the model gets none. A fused head would then have stayed off.
        for handle in fused_heads_in(model):
            undo.enter_context(deferring(cast(nn.Module, output_embeddings(model)), Deferral(handle.backend)))
        output = model(ids)
    logits = getattr(output, "logits", output).float()
    targets = nn.functional.pad(labels[:, 1:], (0, 1), value=NOTHING)  # Cutting the logits would copy them.
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")


def scored_in(batches: Sequence[Batch]) -> int:
    return max(1, sum(batch.scored for batch in batches))


class Corpus(NamedTuple):
    """It holds only the rows that the run uses, so a job's memory does not depend on the size of the file."""

    rows: Tensor
    """Each row has its tokens, and then their labels: (rows, 2, length)."""
    steps: Tensor
    """The numbers of the rows to train on: (steps, batches in a step, rows in a batch)."""
    held_out: Tensor

    @classmethod
    def drawn(cls, rows: Tensor, shape: tuple[int, int, int], seed: int) -> "Corpus":
        """Every tenth row is never trained on, and a few batches of those, from first to last, are scored."""
        numbers, most = torch.arange(len(rows)), HELD_OUT_BATCHES * shape[2]
        is_held_out = numbers % HELD_OUT_EVERY == HELD_OUT_EVERY - 1
        train, held_out = numbers[~is_held_out], numbers[is_held_out]
        steps = train[torch.randint(len(train), shape, generator=torch.Generator().manual_seed(seed))]
        held_out = held_out[:: max(1, len(held_out) // most)][:most]
        used, places = torch.cat([steps.flatten(), held_out]).unique(return_inverse=True)
        return cls(rows[used], places[: steps.numel()].view(shape), places[steps.numel() :])

    def backwards(self) -> "Corpus":
        """Each row is reversed, and its padding stays on the right."""
        lengths, longest = (self.rows[:, :1] != NOTHING).sum(2, keepdim=True), self.rows.shape[2]
        return self._replace(rows=self.rows.take_along_dim((lengths - 1 - torch.arange(longest)) % longest, 2))

    def batch(self, numbers: Tensor, device: torch.device) -> Batch:
        rows = self.rows[numbers].long()
        ids, labels = rows[:, :, (rows[:, 0] != NOTHING).any(0)].unbind(1)
        mask, scored = ids != NOTHING, int((labels[:, 1:] != NOTHING).sum())
        return Batch(ids.clamp(min=0).to(device), labels.to(device), scored, None if mask.all() else mask.to(device))
