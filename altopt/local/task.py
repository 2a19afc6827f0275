"""What a model is to learn, and a step's input, which is checked before anything changes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from altopt._compat import assert_without_waiting

IGNORED = -100


class Batch(NamedTuple):
    """A step's input, on the model's device."""

    inputs: Tensor
    mask: Tensor | None
    """True at real tokens."""
    targets: Tensor
    """The label that each token or sample predicts."""
    labelled: Tensor
    """How many targets are not ignored."""


class Task:
    label_width: int
    """The width of `label_codes`."""

    def read(self, batch: Any, labels: Any) -> Batch:
        raise NotImplementedError

    def read_inputs(self, batch: Any) -> tuple[Tensor, Tensor | None]:
        """The inputs and the mask alone."""
        raise NotImplementedError

    def reached(self, batch: Batch) -> Tensor:
        """For each target, whether a gradient can reach the hidden states in its place."""
        return batch.targets != IGNORED

    def label_codes(self, labels: Tensor) -> Tensor:
        """A row for each label, with a mean square of 1, for a synthesizer to read."""
        raise NotImplementedError


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, non_blocking=device.type == "cuda")


def check_integers(name: str, value: Any) -> None:
    if not isinstance(value, Tensor) or value.is_floating_point() or value.is_complex() or value.dtype == torch.bool:
        raise TypeError(f"{name} must be a tensor of integers, not {getattr(value, 'dtype', type(value).__name__)}")


def check_labels(labels: Tensor, size: int, among: str) -> None:
    labels = labels.long()
    check_range(f"labels other than {IGNORED}", labels.masked_fill(labels == IGNORED, 0), size, among)


def check_range(name: str, values: Tensor, size: int, among: str) -> None:
    values = values.long()
    check_all((values >= 0) & (values < size), f"{name} must lie in the model's {among}, from 0 to {size - 1}")


def check_all(valid: Tensor, message: str) -> None:
    """Values that are on a GPU already are checked there, since reading them would stall it."""
    if not valid.is_cpu:
        assert_without_waiting(valid.all(), message)
    elif not valid.numpy().all():
        raise ValueError(message)
