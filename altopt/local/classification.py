"""The task of a classifier, and how Forward-Forward writes a label into its input."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from altopt._compat import BatchNorm
from altopt.kernels.random import mix_bits
from altopt.local.pieces import evaluating, running_statistics_kept
from altopt.local.sequential import SequentialPieces
from altopt.local.task import IGNORED, Batch, Task, check_integers, check_labels, moved

_PATTERN_PERIOD, _PATTERN_SIZE = 3, 0.25


class Classification(Task):
    def __init__(self, pieces: SequentialPieces) -> None:
        self._pieces, self.label_width = pieces, pieces.classes
        self._tried: set[tuple[torch.Size, torch.dtype]] = set()
        self.check: Callable[[Tensor, list[Tensor]], None] | None = None
        """What a method asks of each new kind of input. It is given the first block's input, and each one's output."""

    def read(self, batch: Any, labels: Any) -> Batch:
        inputs, _ = self.read_inputs(batch)
        check_integers("labels", labels)
        if labels.shape != inputs.shape[:1]:
            raise ValueError(f"labels must have the shape ({len(inputs)},), one per input, not {tuple(labels.shape)}")
        check_labels(labels, self._pieces.classes, "classes")
        if len(inputs) == 1:
            self._try_one_sample(inputs)
        targets = moved(labels, inputs.device).long()
        return Batch(inputs, None, targets, (targets != IGNORED).sum())

    def read_inputs(self, batch: Any) -> tuple[Tensor, None]:
        if not isinstance(batch, Tensor) or batch.ndim < 2 or not len(batch):
            found = f"one of shape {tuple(batch.shape)}" if isinstance(batch, Tensor) else type(batch).__name__
            raise TypeError(f"a classifier's inputs must be a tensor with one or more samples first, not {found}")
        inputs = moved(batch.detach(), self._pieces.device)
        if (kind := (inputs.shape[1:], inputs.dtype)) not in self._tried:
            self._try(inputs[[0, 0]])
            self._tried.add(kind)
        return inputs, None

    def label_codes(self, labels: Tensor) -> Tensor:
        return self._one_hot(labels) * self.label_width**0.5

    def with_labels(self, inputs: Tensor, labels: Tensor | None) -> Tensor:
        """`inputs` are the first block's. A label is as large as its sample's largest value. None is the mean label."""
        classes, flat = self._pieces.classes, inputs.flatten(1)
        codes = torch.full((1, classes), 1 / classes, device=flat.device) if labels is None else self._one_hot(labels)
        peaks = flat.abs().amax(1, keepdim=True)
        codes = (codes * torch.where(peaks > 0, peaks, 1)).to(inputs.dtype)
        if isinstance(self._pieces.first_product, nn.Linear):
            return torch.cat([codes, flat[:, classes:]], dim=1).view(inputs.shape)
        return inputs + (codes @ _patterns(classes, inputs.shape[1:]).to(codes)).view(inputs.shape)

    def wrong_labels(self, labels: Tensor, logits: Tensor, generator: torch.Generator) -> Tensor:
        """Draw wrong labels by their probabilities under `logits`, since a plainly wrong label teaches little."""
        noise = torch.empty_like(logits, dtype=torch.float32).exponential_(generator=generator)
        return (logits.nan_to_num() - noise.log()).scatter_(1, labels[:, None], -torch.inf).argmax(1)

    def _one_hot(self, labels: Tensor) -> Tensor:
        return functional.one_hot(labels, self._pieces.classes).float()

    def _try(self, samples: Tensor) -> None:
        """Run a new kind of input through the model. In a step, a block would fail after those below had stepped."""
        pieces, outputs = self._pieces, []
        with evaluating(pieces.model):
            try:
                first, blocks = pieces.start(samples, None)
                hidden = first.clone()
                for block in blocks:
                    outputs.append(hidden := block(hidden))
                shape = tuple(pieces.logits(hidden).shape[1:])
            except RuntimeError as error:
                raise ValueError(
                    f"the model cannot take samples of {samples.dtype} and shape {tuple(samples.shape[1:])}: {error}"
                ) from error
            if shape != (pieces.classes,):
                raise ValueError(f"the head must give {pieces.classes} scores for a sample, not the shape {shape}")
            if self.check:
                self.check(first, outputs)

    def _try_one_sample(self, inputs: Tensor) -> None:
        """Batch norm may refuse a batch of one, but only in training."""
        model = self._pieces.model
        if norms := [each for each in model.modules() if isinstance(each, BatchNorm) and each.training]:
            with evaluating(model), running_statistics_kept(norms):
                for norm in norms:
                    norm.train()
                model(inputs.clone())


@functools.lru_cache(maxsize=8)
def _patterns(classes: int, shape: torch.Size) -> Tensor:
    """A faint texture for each class. A convolution would see a label in one corner at almost none of its places."""
    # A hash, not a generator: a trained model needs the same patterns under every later release of torch.
    size = (classes, shape[0], *[_PATTERN_PERIOD] * len(shape[1:])) if len(shape) > 1 else (classes, *shape)
    tiles = mix_bits(1 + torch.arange(torch.Size(size).numel(), device="cpu")).view(size) / 2**31 - 1
    for axis, length in enumerate(shape[1:], 2):
        tiles = tiles.index_select(axis, torch.arange(length, device="cpu") % _PATTERN_PERIOD)
    return tiles.flatten(1) * _PATTERN_SIZE
