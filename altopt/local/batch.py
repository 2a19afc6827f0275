"""A step's input, checked before anything changes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from altopt._compat import assert_without_waiting
from altopt.local.pieces import Pieces

IGNORED = -100
_KEYS = ("input_ids", "attention_mask", "labels")


class Batch(NamedTuple):
    """On the model's device."""

    ids: Tensor
    mask: Tensor | None
    """True at real tokens."""
    targets: Tensor
    """The label that each position predicts."""
    labelled: Tensor
    """How many targets are not ignored."""

    def loss(self, logits: Tensor) -> Tensor:
        """The mean cross-entropy, which is 0 if every label is ignored."""
        total = functional.cross_entropy(logits.flatten(0, 1).float(), self.targets.flatten(), reduction="sum")
        return total / self.labelled.clamp(min=1)


def read_batch(pieces: Pieces, batch: Any, labels: Any = None) -> Batch:
    """Without `labels`, the batch's own are used, or else its tokens apart from padding."""
    if not isinstance(batch, Mapping):
        raise TypeError(f"the batch must be a mapping such as {{'input_ids': ids}}, not {type(batch).__name__}")
    if "input_ids" not in batch:
        raise ValueError(f"the batch has no 'input_ids', only {list(batch)}")
    if unknown := [key for key in batch if key not in _KEYS]:
        raise ValueError(f"the batch has {unknown}, which local learning cannot use; it takes {', '.join(_KEYS)}")
    ids, mask = batch["input_ids"], batch.get("attention_mask")
    labels = batch.get("labels") if labels is None else labels
    _check_tokens("input_ids", ids)
    if ids.ndim != 2 or len(ids) == 0:
        raise ValueError(f"input_ids must have the shape (rows, tokens), with a row or more, not {tuple(ids.shape)}")
    if ids.shape[1] < 2:
        raise ValueError(f"a sequence of {ids.shape[1]} tokens is too short: next-token prediction needs at least two")
    if ids.shape[1] > pieces.max_length:
        raise ValueError(f"a sequence of {ids.shape[1]} tokens is too long: the model takes {pieces.max_length}")
    _check_range("input_ids", ids, pieces.input_vocabulary)
    if mask is not None:
        _check_shape("attention_mask", mask, ids)
        _check_all((mask == 0) | (mask == 1), "attention_mask must hold only 0 and 1")
        mask = _moved(mask, pieces.device).bool()
    if labels is None:
        labels = ids = _moved(ids, pieces.device).long()
        labels = labels if mask is None else labels.masked_fill(~mask, IGNORED)
    _check_tokens("labels", labels)
    _check_shape("labels", labels, ids)
    labels = labels.long()
    _check_range(f"labels other than {IGNORED}", labels.masked_fill(labels == IGNORED, 0), pieces.vocabulary)
    targets = functional.pad(_moved(labels, pieces.device)[:, 1:], (0, 1), value=IGNORED)
    return Batch(_moved(ids, pieces.device).long(), mask, targets, (targets != IGNORED).sum())


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, non_blocking=device.type == "cuda")


def _check_tokens(name: str, value: Any) -> None:
    if not isinstance(value, Tensor) or value.is_floating_point() or value.is_complex() or value.dtype == torch.bool:
        raise TypeError(f"{name} must be a tensor of integers, not {getattr(value, 'dtype', type(value).__name__)}")


def _check_shape(name: str, value: Any, ids: Tensor) -> None:
    if not isinstance(value, Tensor) or value.shape != ids.shape:
        found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(f"{name} must be a tensor of the shape of input_ids, {tuple(ids.shape)}, not {found}")


def _check_range(name: str, tokens: Tensor, size: int) -> None:
    tokens = tokens.long()
    _check_all((tokens >= 0) & (tokens < size), f"{name} must lie in the model's vocabulary, from 0 to {size - 1}")


def _check_all(valid: Tensor, message: str) -> None:
    """Values that are on a GPU already are checked there, since reading them would stall it."""
    if not valid.is_cpu:
        assert_without_waiting(valid.all(), message)
    elif not valid.numpy().all():
        raise ValueError(message)
