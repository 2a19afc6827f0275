"""The task of a causal language model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from altopt.local.pieces import Pieces, standardised
from altopt.local.task import IGNORED, Batch, Task, check_all, check_integers, check_labels, check_range, moved

_KEYS = ("input_ids", "attention_mask", "labels")


class NextToken(Task):
    def __init__(self, pieces: Pieces) -> None:
        self._pieces, self.label_width = pieces, pieces.output_layer.weight.shape[1]

    def read(self, batch: Any, labels: Any) -> Batch:
        """Without `labels`, the batch's own are used, or else its tokens apart from padding."""
        ids, mask = self.read_inputs(batch)
        if (length := ids.shape[1]) < 2:
            raise ValueError(f"a sequence of {length} tokens is too short: next-token prediction needs at least two")
        labels = batch.get("labels") if labels is None else labels
        if labels is None:
            labels = ids if mask is None else ids.masked_fill(~mask, IGNORED)
        check_integers("labels", labels)
        _check_shape("labels", labels, ids)
        check_labels(labels, self._pieces.classes, "vocabulary")
        targets = functional.pad(moved(labels, ids.device).long()[:, 1:], (0, 1), value=IGNORED)
        return Batch(ids, mask, targets, (targets != IGNORED).sum())

    def read_inputs(self, batch: Any) -> tuple[Tensor, Tensor | None]:
        if not isinstance(batch, Mapping):
            raise TypeError(f"the batch must be a mapping such as {{'input_ids': ids}}, not {type(batch).__name__}")
        if "input_ids" not in batch:
            raise ValueError(f"the batch has no 'input_ids', only {list(batch)}")
        if unknown := [key for key in batch if key not in _KEYS]:
            raise ValueError(f"the batch has {unknown}, which local learning cannot use; it takes {', '.join(_KEYS)}")
        pieces, ids, mask = self._pieces, batch["input_ids"], batch.get("attention_mask")
        check_integers("input_ids", ids)
        if ids.ndim != 2 or not ids.numel():
            raise ValueError(f"input_ids must have the shape (rows, tokens), a row or more, not {tuple(ids.shape)}")
        if (length := ids.shape[1]) > pieces.max_length:
            raise ValueError(f"a sequence of {length} tokens is too long: the model takes {pieces.max_length}")
        check_range("input_ids", ids, pieces.input_vocabulary, "vocabulary")
        if mask is not None:
            _check_shape("attention_mask", mask, ids)
            check_all((mask == 0) | (mask == 1), "attention_mask must hold only 0 and 1")
            mask = moved(mask, pieces.device).bool()
        return moved(ids, pieces.device).long(), mask

    def reached(self, batch: Batch) -> Tensor:
        """A true gradient is zero at padding, and after a row's last label."""
        labelled = batch.targets != IGNORED
        reached = labelled.flip(1).cumsum(1).flip(1) > 0
        return reached if batch.mask is None else reached & (batch.mask | labelled)

    def label_codes(self, labels: Tensor) -> Tensor:
        """The true gradient is, in the main, the head's row for the next token."""
        return standardised(functional.embedding(labels, self._pieces.output_layer.weight.detach()))


def shuffle_tokens(ids: Tensor, mask: Tensor | None, generator: torch.Generator) -> Tensor:
    """Forward-Forward's negative data: each row's real tokens in a random order, with its padding left in place."""
    keys = torch.rand(ids.shape, generator=generator, device=ids.device)
    if mask is None:
        return ids.gather(1, keys.argsort(dim=1, stable=True))
    # Both orders list the real tokens first, and then the padding as it stands.
    sources = keys.masked_fill(~mask, 2.0).argsort(dim=1, stable=True)
    places = (~mask).byte().argsort(dim=1, stable=True)
    return ids.scatter(1, places, ids.gather(1, sources))


def _check_shape(name: str, value: Any, ids: Tensor) -> None:
    if not isinstance(value, Tensor) or value.shape != ids.shape:
        found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(f"{name} must be a tensor of the shape of input_ids, {tuple(ids.shape)}, not {found}")
