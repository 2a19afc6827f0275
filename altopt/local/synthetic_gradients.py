"""Synthetic Gradients (Jaderberg et al., 2017, arXiv 1608.05343)."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from altopt.local import defaults
from altopt.local.base import LocalMethod, by_stage
from altopt.local.classification import Classification
from altopt.local.config import SyntheticGradientsConfig
from altopt.local.head import backward_from_head
from altopt.local.pieces import Block, Pieces
from altopt.local.stage import Stage, divide_parameters
from altopt.local.synthesizers import Synthesis, Synthesizers
from altopt.local.task import Batch


class SyntheticGradients(LocalMethod[SyntheticGradientsConfig]):
    """Each stage steps at once on a prediction of its gradient; the last stage and the head get the true one.

    >>> import torch, transformers
    >>> model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=48, n_layer=2))
    >>> ids = torch.randint(1000, (2, 16))
    >>> method = SyntheticGradients(model)
    >>> cross_entropy = method.step({"input_ids": ids}, ids)
    """

    _name = "SyntheticGradients"
    _defaults = staticmethod(defaults.synthetic_gradients)
    _defaults_of_format_1 = staticmethod(defaults.synthetic_gradients_of_format_1)
    _own: Synthesizers

    def __init__(self, model: nn.Module, config: SyntheticGradientsConfig | Mapping[str, Any] | None = None) -> None:
        super().__init__(model, SyntheticGradientsConfig._of(config))

    def _build(self, config: SyntheticGradientsConfig) -> tuple[nn.Module, list[Stage]]:
        pieces = self._pieces
        first, *above = by_stage(pieces.blocks, config)
        divided = divide_parameters(self.model, [[*pieces.inputs, *first], *above, pieces.head])
        stages = [Stage(named, config.main_learning_rate, config) for named in divided]
        blocks = [stage[-1] for stage in by_stage(range(len(pieces.blocks)), config)[:-1]]
        own = Synthesizers(cast(str, config.synthesizer), blocks, pieces, self._task, config.seed).to(pieces.device)
        if pieces.output_layer.weight.dtype == torch.bfloat16:  # Products in fp32 would cost more than the block's own.
            own.synthesizers.bfloat16()
        if above:
            unclipped = dataclasses.replace(config, max_grad_norm=None)
            stages.append(Stage(list(own.named_parameters()), config.synth_learning_rate, unclipped))
        return own, stages

    def _use(self, config: SyntheticGradientsConfig, own: nn.Module) -> None:
        super()._use(config, own)
        if isinstance(self._task, Classification):
            self._task.check = functools.partial(_check_outputs, self._own.kind, self._own.blocks, self._pieces)

    @property
    def synthesizers(self) -> nn.ModuleList:
        """A `GradientSynthesizer` for each stage but the last."""
        return self._own.synthesizers

    def _train(self, batch: Batch) -> dict[str, Tensor]:
        runtime = self._runtime
        with runtime.autocast():
            hidden, stages = self._start(batch.inputs, batch.mask)
        synthesis = Synthesis(self._own, batch, self._pieces, self._task, runtime)
        train = self._backpropagate if self.steps < self._config.warmup_steps else self._train_decoupled
        loss = train(hidden, stages, batch, synthesis)
        if synthesis.target_norms:
            self._stages[-1].step(runtime)
            norms = torch.stack(synthesis.target_norms)
            runtime.average([norms])
            self._own.track(norms)
        return {"task_loss": loss} | {f"block_{index}/cosine": cosine for index, cosine in enumerate(synthesis.cosines)}

    def _train_decoupled(self, hidden: Tensor, stages: list[Block], batch: Batch, synthesis: Synthesis) -> Tensor:
        runtime, last = self._runtime, len(stages) - 1
        prediction = None
        for index, stage in enumerate(stages):
            below = prediction
            with runtime.autocast():
                output = stage(hidden)
            if index < last:
                prediction = synthesis.predict(index, output)
                runtime.backward(output, prediction.grad)
                self._step_on_prediction(index)
            else:
                loss = backward_from_head(self._pieces, runtime, output, batch)
            if below is not None:
                synthesis.fit(below, hidden)
            hidden = output.detach().requires_grad_()
        for each in self._stages[last : last + 2]:
            each.step(runtime)
        return loss

    def _step_on_prediction(self, index: int) -> None:
        scale = cast(float, self._config.prediction_rate_scale)
        self._stages[index].step(self._runtime, scale)
        if index == 0 and scale != 1:  # A tied embedding steps at the head's rate, so its prediction is scaled instead.
            for param in nn.ModuleList(self._pieces.inputs).parameters():
                if param.grad is not None:
                    param.grad.mul_(scale)

    def _backpropagate(self, hidden: Tensor, stages: list[Block], batch: Batch, synthesis: Synthesis) -> Tensor:
        """A step of the warm-up, in which the synthesizers learn from true gradients."""
        outputs = []
        for stage in stages:
            with self._runtime.autocast():
                hidden = stage(hidden)
            hidden.requires_grad_().retain_grad()
            outputs.append(hidden)
        loss = backward_from_head(self._pieces, self._runtime, hidden, batch)
        for index, output in enumerate(outputs[:-1]):
            synthesis.fit(synthesis.predict(index, output), output)
        for each in self._stages[: len(stages) + 1]:
            each.step(self._runtime)
        return loss

    def _summarise(self) -> None:
        if cosines := [value for name, value in self.metrics.items() if name.endswith("/cosine")]:
            self.metrics["cosine"] = sum(cosines) / len(cosines)
        self.metrics["loss"] = self.metrics["task_loss"]


def _check_outputs(kind: str, blocks: list[int], pieces: Pieces, _: Tensor, outputs: list[Tensor]) -> None:
    for block in blocks:
        pieces.as_rows(block, outputs[block])
        if kind == "head" and outputs[block].shape != outputs[-1].shape:
            raise ValueError(
                f"the 'head' synthesizer shows the head each stage's output, but block {block} gives the shape "
                f"{tuple(outputs[block].shape[1:])} and the head takes {tuple(outputs[-1].shape[1:])}; use 'label'"
            )
