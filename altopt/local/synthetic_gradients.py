"""Synthetic Gradients (Jaderberg et al., 2017, arXiv 1608.05343) for causal language models."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from altopt.local.base import LocalMethod
from altopt.local.batch import Batch
from altopt.local.config import Key, count, either, number, one_of, parse_config
from altopt.local.pieces import Block
from altopt.local.stage import Stage, divide_parameters
from altopt.local.synthesizers import Synthesis, Synthesizers

# Adam takes full steps on however weak a prediction, so the weaker synthesizers need a lower rate.
_RATE_SCALES = {"mlp": 0.01, "label": 0.03, "head": 1.0}
_KEYS = {
    "main_learning_rate": Key(1e-5, number),
    "synth_learning_rate": Key(1e-4, number),
    "synthesizer": Key("mlp", one_of(*_RATE_SCALES)),
    "warmup_steps": Key(0, count),
    "prediction_rate_scale": Key(None, either(None, number)),
}


class SyntheticGradients(LocalMethod):
    """Each block steps at once on a prediction of its gradient; the last block and the head get the true one.

    >>> method = SyntheticGradients(model, {"synthesizer": "head", "main_learning_rate": 1e-3})
    >>> cross_entropy = method.step({"input_ids": ids}, ids)
    """

    _name = "SyntheticGradients"
    _matching_keys = ("synthesizer",)
    _own: Synthesizers

    def __init__(self, model: nn.Module, config: Mapping[str, Any] | None = None) -> None:
        parsed = parse_config(config, _KEYS)
        if parsed["prediction_rate_scale"] is None:
            parsed["prediction_rate_scale"] = _RATE_SCALES[parsed["synthesizer"]]
        super().__init__(model, parsed)
        pieces = self._pieces
        first, *above = pieces.blocks
        modules = [[*pieces.embeddings, first], *([block] for block in above), [pieces.norm, pieces.head]]
        self._stages = [Stage(each, parsed["main_learning_rate"], parsed) for each in divide_parameters(model, modules)]
        self._own = Synthesizers(parsed["synthesizer"], len(above), pieces.width, parsed["seed"]).to(pieces.device)
        if pieces.head.weight.dtype == torch.bfloat16:  # Products in fp32 would cost more than the block's own.
            self.synthesizers.bfloat16()
        if above:
            named = list(self._own.named_parameters())
            self._stages.append(Stage(named, parsed["synth_learning_rate"], parsed | {"max_grad_norm": None}))

    @property
    def synthesizers(self) -> nn.ModuleList:
        """A `GradientSynthesizer` for each block but the last."""
        return self._own.synthesizers

    def _train(self, batch: Batch) -> dict[str, Tensor]:
        pieces, runtime = self._pieces, self._runtime
        with runtime.autocast():
            hidden = pieces.embed(batch.ids)
            blocks = pieces.calls(hidden, batch.mask)
        synthesis = Synthesis(self._own, batch, pieces, runtime)
        train = self._backpropagate if self.steps < self._config["warmup_steps"] else self._train_decoupled
        loss = train(hidden, blocks, batch, synthesis)
        if synthesis.target_norms:
            self._stages[-1].step(runtime)
            norms = torch.stack(synthesis.target_norms)
            runtime.average([norms])
            self._own.track(norms)
        return {"task_loss": loss} | {f"block_{index}/cosine": cosine for index, cosine in enumerate(synthesis.cosines)}

    def _train_decoupled(self, hidden: Tensor, blocks: list[Block], batch: Batch, synthesis: Synthesis) -> Tensor:
        runtime, last = self._runtime, len(blocks) - 1
        prediction = None
        for index, block in enumerate(blocks):
            below = prediction
            with runtime.autocast():
                output = block(hidden)
            if index < last:
                prediction = synthesis.predict(index, output)
                runtime.backward(output, prediction.grad)
                self._step_on_prediction(index)
            else:
                loss = self._true_backward(output, batch)
            if below is not None:
                synthesis.fit(below, hidden)
            hidden = output.detach().requires_grad_()
        for stage in self._stages[last : last + 2]:
            stage.step(runtime)
        return loss

    def _step_on_prediction(self, index: int) -> None:
        scale = self._config["prediction_rate_scale"]
        self._stages[index].step(self._runtime, scale)
        if index == 0 and scale != 1:  # A tied embedding steps at the head's rate, so its prediction is scaled instead.
            for param in self._pieces.embeddings[0].parameters():
                if param.grad is not None:
                    param.grad.mul_(scale)

    def _backpropagate(self, hidden: Tensor, blocks: list[Block], batch: Batch, synthesis: Synthesis) -> Tensor:
        """A step of the warm-up, in which the synthesizers learn from true gradients."""
        outputs = []
        for block in blocks:
            with self._runtime.autocast():
                hidden = block(hidden)
            hidden.requires_grad_().retain_grad()
            outputs.append(hidden)
        loss = self._true_backward(hidden, batch)
        for index, output in enumerate(outputs[:-1]):
            synthesis.fit(synthesis.predict(index, output), output)
        for stage in self._stages[: len(blocks) + 1]:
            stage.step(self._runtime)
        return loss

    def _true_backward(self, output: Tensor, batch: Batch) -> Tensor:
        with self._runtime.autocast():
            loss = batch.loss(self._pieces.logits(output))
        self._runtime.backward(loss)
        return loss

    def _summarise(self) -> None:
        if cosines := [value for name, value in self.metrics.items() if name.endswith("/cosine")]:
            self.metrics["cosine"] = sum(cosines) / len(cosines)
        self.metrics["loss"] = self.metrics["task_loss"]
