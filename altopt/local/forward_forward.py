"""Forward-Forward (Hinton, 2022, arXiv 2212.13345)."""

import functools
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from altopt.local import defaults
from altopt.local.base import LocalMethod, by_stage
from altopt.local.classification import Classification
from altopt.local.config import ForwardForwardConfig
from altopt.local.head import backward_from_head
from altopt.local.language import shuffle_tokens
from altopt.local.pieces import Block, evaluating, in_turn
from altopt.local.stage import Stage, divide_parameters
from altopt.local.task import IGNORED, Batch
from altopt.local.traits import Traits

_AUTO_SLOPE = 20.0
_FAR = 10.0
_DROWNING = 3.0
"""A stage rate of this many times the embeddings' size over the width leaves the head nothing of the tokens."""


class ForwardForward(LocalMethod[ForwardForwardConfig]):
    """Each stage learns to give positive data a larger output than negative data; the head learns on top.

    For a classifier those are an input with its true label written in, and with a wrong one. For a language model they
    are real text, and the same text shuffled.

    >>> model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
    >>> images, labels = torch.rand(8, 784), torch.arange(8)
    >>> method = ForwardForward(model)
    >>> mean_stage_loss = method.step(images, labels)
    >>> classes = method.predict(images).argmax(1)
    """

    _name = "ForwardForward"
    _defaults = staticmethod(defaults.forward_forward)
    _defaults_of_format_1 = staticmethod(defaults.forward_forward_of_format_1)

    def __init__(self, model: nn.Module, config: ForwardForwardConfig | Mapping[str, Any] | None = None) -> None:
        super().__init__(model, ForwardForwardConfig._of(config))
        pieces = self._pieces
        if not any(param.requires_grad for stage in self._stages for param in stage.params):
            raise ValueError("only the embeddings require a gradient, and Forward-Forward keeps those fixed")
        if isinstance(self._task, Classification):
            if pieces.classes < 2:
                raise ValueError("Forward-Forward needs a wrong label, so the head must have two classes or more")
            self._task.check = functools.partial(_check_room_for_a_label, pieces.classes)

    def _build(self, config: ForwardForwardConfig) -> tuple[nn.Module, list[Stage]]:
        *divided, head = divide_parameters(self.model, [*by_stage(self._pieces.blocks, config), self._pieces.head])
        stages = [Stage(named, config.learning_rate, config) for named in divided]
        return nn.Module(), [*stages, Stage(head, config.head_learning_rate, config)]

    def _before_the_first_step(self) -> None:
        """The refusals wait until now, so that a run that is under way can still be loaded and go on."""
        super()._before_the_first_step()
        if self._traits:  # A classifier's blocks get inputs of unit size, which nothing can drown.
            self._refuse_a_far_threshold()
            self._refuse_a_drowning_rate(self._traits)

    def _refuse_a_far_threshold(self) -> None:
        if not isinstance(threshold := self._config.threshold, float):
            return
        ids = self._pieces.probe()  # Unlike a batch, it gives every process the same answer.
        with evaluating(self.model), self._runtime.autocast():
            typical = _goodnesses(*self._start(ids, None), ids.numel()).median().item()
        if not threshold / _FAR <= typical <= threshold * _FAR:
            raise ValueError(
                f"the threshold {threshold:g} is far from this model's goodness, about {typical:.3g}: reaching it "
                'would wipe out what the activations hold. Leave "threshold" out'
            )

    def _refuse_a_drowning_rate(self, traits: Traits) -> None:
        """The limit is known for fresh blocks that train whole, and not for adapters."""
        is_whole = all(param.requires_grad for stage in self._stages[:-1] for param in stage.params)
        rate, chosen = self._given.learning_rate, self._defaults(self._given, traits)["learning_rate"]
        most = max(chosen, _DROWNING * traits.input_size / traits.width)
        if rate is not None and rate > most and is_whole and not traits.is_pretrained:
            raise ValueError(
                f"at a learning_rate of {rate:g}, above {most:.2g}, the blocks would wipe out this model's embeddings, "
                f'whose size is {traits.input_size:.2g}. Leave "learning_rate" out, or start from embeddings of size 1'
            )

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
            loss, slope = contrast(goodness, weights, cast(float | str, self._config.threshold))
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
