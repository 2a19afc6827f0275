"""Forward-Forward (Hinton, 2022, arXiv 2212.13345)."""

import dataclasses
import functools
import statistics
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from altopt._warnings import warn
from altopt.local.base import LocalMethod
from altopt.local.classification import Classification
from altopt.local.config import ForwardForwardConfig
from altopt.local.head import backward_from_head
from altopt.local.language import shuffle_tokens
from altopt.local.pieces import Block, evaluating, in_turn
from altopt.local.stage import Stage, divide_parameters
from altopt.local.task import IGNORED, Batch

_AUTO_SLOPE = 20.0
_FAR = 10.0


class ForwardForward(LocalMethod[ForwardForwardConfig]):
    """Each stage learns to give positive data a larger output than negative data; the head learns on top.

    For a classifier those are an input with its true label written in, and with a wrong one. For a language model they
    are real text, and the same text shuffled.

    >>> model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
    >>> images, labels = torch.rand(8, 784), torch.arange(8)
    >>> method = ForwardForward(model, {"threshold": "auto", "learning_rate": 1e-3})
    >>> mean_stage_loss = method.step(images, labels)
    >>> classes = method.predict(images).argmax(1)
    """

    _name = "ForwardForward"

    def __init__(self, model: nn.Module, config: ForwardForwardConfig | Mapping[str, Any] | None = None) -> None:
        parsed = ForwardForwardConfig._of(config)
        head_rate = parsed.learning_rate if parsed.head_learning_rate is None else parsed.head_learning_rate
        super().__init__(model, dataclasses.replace(parsed, head_learning_rate=head_rate))
        pieces = self._pieces
        *stages, head = divide_parameters(model, [*self._by_stage(pieces.blocks), pieces.head])
        self._stages = [Stage(each, parsed.learning_rate, parsed) for each in stages] + [Stage(head, head_rate, parsed)]
        if not any(param.requires_grad for stage in self._stages for param in stage.params):
            raise ValueError("only the embeddings require a gradient, and Forward-Forward keeps those fixed")
        self._threshold_checked = parsed.threshold == "auto"
        if isinstance(self._task, Classification):
            if pieces.classes < 2:
                raise ValueError("Forward-Forward needs a wrong label, so the head must have two classes or more")
            self._task.check = functools.partial(_check_room_for_a_label, pieces.classes)
            self._threshold_checked = True  # Each block's input has unit size, so any threshold can be reached.

    def goodness(self, batch: Mapping[str, Tensor] | Tensor) -> Tensor:
        """The stages' mean goodness, for each row of text, or for each sample under each label. Nothing trains."""
        with torch.no_grad(), self._runtime.autocast():
            inputs, mask = self._task.read_inputs(batch)
            if isinstance(self._task, Classification):
                with evaluating(self.model):
                    return self._goodness_by_label(self._task, inputs).mean(0)
            real = torch.ones_like(inputs) if mask is None else mask
            by_token = _goodnesses(*self._start(inputs, mask), inputs.numel()).mean(0).view(inputs.shape)
            return (by_token * real).sum(1) / real.sum(1).clamp(min=1)

    def _scores(self, inputs: Tensor, mask: Tensor | None) -> Tensor:
        if not isinstance(self._task, Classification):
            return super()._scores(inputs, mask)
        if self._config.predict_by == "head":
            return self._pieces.logits(_neutral_features(self._task, *self._start(inputs, None)))
        # They are logarithms, so that each stage has a say whatever the size of its outputs.
        return self._goodness_by_label(self._task, inputs).clamp(min=1e-30).log().mean(0)

    def _goodness_by_label(self, task: Classification, inputs: Tensor) -> Tensor:
        first, stages = self._start(inputs, None)
        labels = torch.arange(self._pieces.classes, device=inputs.device)[:, None].expand(-1, len(inputs))
        return torch.stack([_goodnesses(task.with_labels(first, each), stages, len(first)) for each in labels], dim=-1)

    def _as_run(self, blocks: list[Block]) -> list[Block]:
        """A classifier's blocks get inputs of unit size, so that none can read its goodness off the one below."""
        if isinstance(self._task, Classification):
            return [functools.partial(in_turn, (_of_unit_size, block)) for block in blocks]
        return blocks

    def _train(self, batch: Batch) -> dict[str, Tensor]:
        task, runtime = self._task, self._runtime
        if isinstance(task, Classification):
            with torch.no_grad(), runtime.autocast():
                first, calls = self._start(batch.inputs, None)
                features = _neutral_features(task, first, calls)
                with evaluating(self._pieces.head[0]):
                    logits = self._pieces.logits(features.clone())
                true = batch.targets.clamp(min=0)
                labels = torch.cat([true, task.wrong_labels(true, logits, self._generator())])
                both = task.with_labels(torch.cat([first, first]), labels)
            figures, _ = self._train_stages(both, calls, batch.targets != IGNORED)
        else:
            ids = torch.cat([batch.inputs, shuffle_tokens(batch.inputs, batch.mask, self._generator())])
            real = torch.ones_like(batch.inputs) if batch.mask is None else batch.mask
            with torch.no_grad(), runtime.autocast():
                both, calls = self._start(ids, None if batch.mask is None else real.repeat(2, 1))
            figures, hidden = self._train_stages(both, calls, real)
            features = hidden[: len(batch.inputs)]
        figures["task_loss"] = backward_from_head(self._pieces, runtime, features, batch)
        self._stages[-1].step(runtime)
        return figures

    def _train_stages(self, hidden: Tensor, calls: list[Block], real: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """`hidden` is the positive data and then the negative. Returns the metrics and the last output."""
        runtime, weights = self._runtime, real.flatten() / real.sum().clamp(min=1)
        figures: dict[str, Tensor] = {}
        for index, (call, stage) in enumerate(zip(calls, self._stages, strict=False)):
            with runtime.autocast():
                output = call(hidden)
            rows = (hidden := output.detach()).reshape(2 * len(weights), -1)
            goodness = _goodness(rows).view(2, -1)
            loss, slope = contrast(goodness, weights, self._config.threshold)
            grad = rows * slope.view(-1, 1).mul_(2 / rows.shape[1])
            runtime.backward(output, (_centered(grad, weights) if self._config.centered else grad).view(output.shape))
            stage.step(runtime)
            names = (f"block_{index}/{name}" for name in ("loss", "positive_goodness", "negative_goodness"))
            figures.update(zip(names, (loss, *(goodness * weights).sum(1)), strict=True))
        return figures, hidden

    def _generator(self) -> torch.Generator:
        """The seed depends on the step, so that a resumed run shuffles alike without the global generator."""
        key = np.random.SeedSequence([self._config.seed, self._runtime.rank, self.steps])
        return torch.Generator(self._device).manual_seed(int(key.generate_state(1)[0]))

    def _summarise(self) -> None:
        metrics, blocks = self.metrics, [f"block_{index}" for index in range(len(self._stages) - 1)]
        for block in blocks:
            gap = metrics[f"{block}/positive_goodness"] - metrics[f"{block}/negative_goodness"]
            metrics[f"{block}/separation"] = gap
        for name in ("loss", "separation"):
            metrics[name] = sum(metrics[f"{block}/{name}"] for block in blocks) / len(blocks)
        if not self._threshold_checked:
            self._threshold_checked = True
            threshold = float(self._config.threshold)
            typical = statistics.median(metrics[f"{block}/positive_goodness"] for block in blocks)
            if not threshold / _FAR <= typical <= threshold * _FAR:
                warn(
                    f"the threshold {threshold:g} is far from this model's goodness, about {typical:.3g}: reaching it "
                    'will wipe out what the activations hold. Set "threshold" to "auto"'
                )


def _check_room_for_a_label(classes: int, samples: Tensor, _: list[Tensor]) -> None:
    if (size := samples[0].numel()) <= classes:
        raise ValueError(f"an input of {size} values is too small to hold a label of {classes} classes beside its data")


def _neutral_features(task: Classification, first: Tensor, stages: list[Block]) -> Tensor:
    return _of_unit_size(in_turn(stages, task.with_labels(first, None)))


def _goodnesses(hidden: Tensor, stages: list[Block], count: int) -> Tensor:
    """For each stage, the goodness of `count` samples or tokens."""
    return torch.stack([_goodness((hidden := stage(hidden)).reshape(count, -1)) for stage in stages])


def _of_unit_size(hidden: Tensor) -> Tensor:
    """Scale each sample to a mean square of 1."""
    return functional.rms_norm(hidden.float(), hidden.shape[1:], eps=1e-12).to(hidden.dtype)


def _goodness(hidden: Tensor) -> Tensor:
    return torch.linalg.vector_norm(hidden, dim=-1, dtype=torch.float32).square_().div_(hidden.shape[-1])


def _centered(grad: Tensor, weights: Tensor) -> Tensor:
    """The gradient less its mean over the real tokens, positive and negative.

    The mean asks for one vector to be added to every token. That is a block's quickest way to steady its goodness,
    and the vector then grows until it drowns the tokens.
    """
    halves = grad.reshape(2, len(weights), -1)
    return halves.addcmul_(weights[:, None], halves.sum((0, 1)), value=-0.5).view(grad.shape)


def contrast(goodness: Tensor, weights: Tensor, threshold: float | str) -> tuple[Tensor, Tensor]:
    """A block's loss, and its derivative by `goodness`, whose two rows are the positive and the negative tokens'.

    `weights` average over one row. The derivative is written out because autograd's many small operations would
    take a noticeable share of a small model's step.
    """
    if isinstance(threshold, str):
        mean = ((goodness * weights).sum() / 2).clamp_(min=1e-20)
        relative = goodness / mean
        errors = (relative - 1).mul_(_AUTO_SLOPE)
    else:
        errors = goodness - threshold
    errors[0].neg_()
    loss = functional.softplus(errors).mul_(weights).sum()
    slope = errors.sigmoid_().mul_(weights)
    slope[0].neg_()
    if isinstance(threshold, str):  # Each token also moves the mean.
        slope.addcmul_(weights, (slope * relative).sum(), value=-0.5).mul_(_AUTO_SLOPE / mean)
    return loss, slope
