"""Forward-Forward (Hinton, 2022, arXiv 2212.13345) for causal language models."""

import statistics
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from altopt._warnings import warn
from altopt.local.base import LocalMethod
from altopt.local.batch import Batch, read_batch
from altopt.local.config import Key, either, flag, number, parse_config, positive
from altopt.local.stage import Stage, divide_parameters

_KEYS = {
    "threshold": Key(2.0, either("auto", positive)),
    "learning_rate": Key(1e-4, number),
    "head_learning_rate": Key(None, either(None, number)),
    "centered": Key(False, flag),
}
_AUTO_SLOPE = 20.0
_FAR = 10.0


class ForwardForward(LocalMethod):
    """Each block learns to give real text a larger output than the same text shuffled; the head learns on top.

    >>> method = ForwardForward(model, {"threshold": "auto", "centered": True, "learning_rate": 1e-3})
    >>> mean_block_loss = method.step({"input_ids": ids}, ids)
    >>> cross_entropy = method.metrics["task_loss"]
    """

    _name = "ForwardForward"

    def __init__(self, model: nn.Module, config: Mapping[str, Any] | None = None) -> None:
        parsed = parse_config(config, _KEYS)
        if parsed["head_learning_rate"] is None:
            parsed["head_learning_rate"] = parsed["learning_rate"]
        super().__init__(model, parsed)
        pieces = self._pieces
        *blocks, head = divide_parameters(model, [*([block] for block in pieces.blocks), [pieces.norm, pieces.head]])
        self._stages = [Stage(named, parsed["learning_rate"], parsed) for named in blocks]
        self._stages.append(Stage(head, parsed["head_learning_rate"], parsed))
        if not any(param.requires_grad for stage in self._stages for param in stage.params):
            raise ValueError("only the embeddings require a gradient, and Forward-Forward keeps those fixed")
        self._threshold_checked = parsed["threshold"] == "auto"

    @torch.no_grad()
    def goodness(self, batch: Mapping[str, Tensor]) -> Tensor:
        """Each row's mean goodness over its tokens and the blocks: higher for text that looks real. Nothing trains."""
        ids, mask, *_ = read_batch(self._pieces, batch)
        with self._runtime.autocast():
            hidden = self._pieces.embed(ids)
            by_block = []
            for block in self._pieces.calls(hidden, mask):
                hidden = block(hidden)
                by_block.append(_goodness(hidden))
        real = torch.ones_like(ids) if mask is None else mask
        return (torch.stack(by_block).mean(0) * real).sum(1) / real.sum(1).clamp(min=1)

    def _train(self, batch: Batch) -> dict[str, Tensor]:
        pieces, runtime = self._pieces, self._runtime
        ids = torch.cat([batch.ids, shuffle_tokens(batch.ids, batch.mask, self._generator())])
        mask = None if batch.mask is None else batch.mask.repeat(2, 1)
        real = (torch.ones_like(batch.ids) if batch.mask is None else batch.mask).flatten().float()
        weights = real / real.sum().clamp(min=1)
        with torch.no_grad(), runtime.autocast():
            hidden = pieces.embed(ids)
            blocks = pieces.calls(hidden, mask)
        figures: dict[str, Tensor] = {}
        for index, (block, stage) in enumerate(zip(blocks, self._stages, strict=False)):
            with runtime.autocast():
                output = block(hidden)
            hidden = output.detach()
            goodness = _goodness(hidden).view(2, -1)
            loss, slope = contrast(goodness, weights, self._config["threshold"])
            grad = hidden * slope.view(*ids.shape, 1).mul_(2 / hidden.shape[-1])
            runtime.backward(output, _centered(grad, weights) if self._config["centered"] else grad)
            stage.step(runtime)
            names = (f"block_{index}/{name}" for name in ("loss", "positive_goodness", "negative_goodness"))
            figures.update(zip(names, (loss, *(goodness * weights).sum(1)), strict=True))
        with runtime.autocast():
            figures["task_loss"] = batch.loss(pieces.logits(hidden[: len(batch.ids)]))
        runtime.backward(figures["task_loss"])
        self._stages[-1].step(runtime)
        return figures

    def _generator(self) -> torch.Generator:
        """Keyed by the step, so that a resumed run shuffles alike and the global generator is left alone."""
        key = np.random.SeedSequence([self._config["seed"], self._runtime.rank, self.steps])
        return torch.Generator(self._device).manual_seed(int(key.generate_state(1)[0]))

    def _summarise(self) -> None:
        metrics, blocks = self.metrics, [f"block_{index}" for index in range(len(self._pieces.blocks))]
        for block in blocks:
            gap = metrics[f"{block}/positive_goodness"] - metrics[f"{block}/negative_goodness"]
            metrics[f"{block}/separation"] = gap
        for name in ("loss", "separation"):
            metrics[name] = sum(metrics[f"{block}/{name}"] for block in blocks) / len(blocks)
        if not self._threshold_checked:
            self._threshold_checked = True
            threshold = self._config["threshold"]
            typical = statistics.median(metrics[f"{block}/positive_goodness"] for block in blocks)
            if not threshold / _FAR <= typical <= threshold * _FAR:
                warn(
                    f"the threshold {threshold:g} is far from this model's goodness, about {typical:.3g}: reaching it "
                    'will wipe out what the activations hold. Set "threshold" to "auto"'
                )


def shuffle_tokens(ids: Tensor, mask: Tensor | None, generator: torch.Generator) -> Tensor:
    """Each row's real tokens in a random order, with its padding left in place."""
    keys = torch.rand(ids.shape, generator=generator, device=ids.device)
    if mask is None:
        return ids.gather(1, keys.argsort(dim=1, stable=True))
    # Both orders list the real tokens first, and then the padding as it stands.
    sources = keys.masked_fill(~mask, 2.0).argsort(dim=1, stable=True)
    places = (~mask).byte().argsort(dim=1, stable=True)
    return ids.scatter(1, places, ids.gather(1, sources))


def _goodness(hidden: Tensor) -> Tensor:
    return torch.linalg.vector_norm(hidden, dim=-1, dtype=torch.float32).square_().div_(hidden.shape[-1])


def _centered(grad: Tensor, weights: Tensor) -> Tensor:
    """Less its mean over the real tokens, positive and negative.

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
