"""What Forward-Forward and Synthetic Gradients share: the frame of a step, devices and saved state."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from altopt.local.config import Config
from altopt.local.language import NextToken
from altopt.local.pieces import Block, evaluating, in_turn, writable
from altopt.local.runtime import Runtime
from altopt.local.splitting import split_model
from altopt.local.stage import Stage
from altopt.local.task import Batch
from altopt.optim.capture import refuse_graph_capture
from altopt.optim.options import check_integer
from altopt.optim.saved_groups import check_format_version

FORMAT_VERSION = 1
Settings = TypeVar("Settings", bound=Config)
Item = TypeVar("Item")


class LocalMethod(Generic[Settings]):
    """A subclass fills `_stages`, and trains on one batch in `_train`."""

    _name: ClassVar[str]
    _matching_keys: ClassVar[tuple[str, ...]] = ()
    """Config keys in which a checkpoint must agree with the method."""

    def __init__(self, model: nn.Module, config: Settings) -> None:
        self.model = model
        self.metrics: dict[str, float] = {}
        """The figures of the last step, for this process's batch."""
        self.steps = 0
        self._config = config
        self._pieces, self._task = split_model(model)
        self._device = self._pieces.device
        self._runtime = Runtime(model, self.config.backend)
        self._stages: list[Stage] = []
        self._own: nn.Module = nn.Module()
        """Weights and buffers that belong to the method, not to the model."""
        self._loaded_scale: tuple[float, int] | None = None

    @property
    def config(self) -> Settings:
        """Every setting, parsed, with the defaults filled in."""
        return self._config

    @property
    def optimizers(self) -> list[Optimizer]:
        """The optimizers, for schedulers: each stage's, the head's, and then the synthesizers' if there are any."""
        return [stage.optimizer for stage in self._stages]

    def set_accelerator(self, accelerator: Any) -> None:
        """Take on an Accelerator's device, mixed precision and processes. All start from the first one's weights."""
        self._runtime = Runtime(self.model, self.config.backend, accelerator)
        if accelerator is not None:
            self.model.to(accelerator.device)
        self._follow_model()
        self._restore_loss_scale()
        self._runtime.share(nn.ModuleList([self.model, self._own]))

    def step(self, batch: Mapping[str, Tensor] | Tensor, labels: Tensor | None = None) -> float:
        """Train on a classifier's inputs, or on a language model's `input_ids` and optional `attention_mask`.

        A language model's labels are shifted here. The label -100 is ignored.
        """
        refuse_graph_capture()
        self._runtime.refuse_join()
        with self._runtime.autocast():
            checked = self._task.read(batch, labels)
        self._follow_model()
        for stage in self._stages:
            stage.clear()
        try:
            with torch.enable_grad():
                figures = self._train(checked)
        finally:
            self._runtime.end_step()
        self.steps += 1
        figures["labelled_tokens"] = checked.labelled.float()
        values = torch.stack(list(figures.values())).detach().tolist()  # One wait for the device, for them all.
        self.metrics = dict(zip(figures, values, strict=True))
        self._summarise()
        return self.metrics["loss"]

    def predict(self, inputs: Mapping[str, Tensor] | Tensor) -> Tensor:
        """A score for each class, or for each next token; the highest is the prediction. Nothing trains."""
        with evaluating(self.model), self._runtime.autocast():
            return self._scores(*self._task.read_inputs(inputs))

    def _scores(self, inputs: Tensor, mask: Tensor | None) -> Tensor:
        hidden, blocks = self._pieces.start(inputs, mask)
        leading = inputs.shape if isinstance(self._task, NextToken) else inputs.shape[:1]
        return self._pieces.logits(in_turn(blocks, hidden).flatten(0, len(leading) - 1)).view(*leading, -1)

    def _by_stage(self, by_block: Sequence[Item]) -> list[Sequence[Item]]:
        size = self._config.blocks_per_stage
        return [by_block[first : first + size] for first in range(0, len(by_block), size)]

    def _start(self, inputs: Tensor, mask: Tensor | None) -> tuple[Tensor, list[Block]]:
        """The first stage's input, and each stage as a function of the hidden states."""
        hidden, blocks = self._pieces.start(inputs, mask)
        return hidden, [functools.partial(in_turn, (writable, *each)) for each in self._by_stage(self._as_run(blocks))]

    def _as_run(self, blocks: list[Block]) -> list[Block]:
        return blocks

    def _train(self, batch: Batch) -> dict[str, Tensor]:
        """Step every stage, and return the metrics as fp32 scalars on the device."""
        raise NotImplementedError

    def _summarise(self) -> None:
        """Complete `metrics`, which are on the host now, with at least `loss`."""
        raise NotImplementedError

    def _follow_model(self) -> None:
        """The model may have moved to another device since the last step."""
        if self._device != self._pieces.device:
            self._device = self._pieces.device
            self._own.to(self._device)
            for optimizer in self.optimizers:
                optimizer.load_state_dict(optimizer.state_dict())

    def state_dict(self) -> dict[str, Any]:
        """All but the model's own weights, as tensors and plain values. It is the same in every process."""
        return {
            "format_version": FORMAT_VERSION,
            "method": self._name,
            "config": {key: getattr(self._config, key) for key in self._matching_keys},
            "steps": self.steps,
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "tensors": dict(self._own.state_dict()),
            "loss_scale": self._runtime.loss_scale or self._loaded_scale,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take in the whole state, or raise `ValueError` and change nothing."""
        _check_state(state, self.state_dict(), len(self._pieces.blocks))
        for stage, saved in zip(self._stages, state["optimizers"], strict=True):
            stage.new_optimizer().load_state_dict(saved)  # A rehearsal, so that a late refusal changes no early block.
        for stage, saved in zip(self._stages, state["optimizers"], strict=True):
            stage.optimizer.load_state_dict(saved)
        self._own.load_state_dict(state["tensors"])
        self.steps, self.metrics = state["steps"], {}
        self._loaded_scale = state["loss_scale"]
        self._restore_loss_scale()

    def _restore_loss_scale(self) -> None:
        """The state may be loaded before or after `set_accelerator`."""
        if self._loaded_scale is not None and self._runtime.scaler:
            self._runtime.load_loss_scale(*self._loaded_scale)
            self._loaded_scale = None


def _check_state(state: Any, live: Mapping[str, Any], blocks: int) -> None:
    if not isinstance(state, Mapping) or "format_version" not in state or "method" not in state:
        raise ValueError("this is not the state dict of ForwardForward or SyntheticGradients")
    check_format_version(state["format_version"], FORMAT_VERSION)
    if state["method"] != live["method"]:
        raise ValueError(f"the state is for {state['method']}, not {live['method']}")
    if missing := live.keys() - set(state):
        raise ValueError(f"the state lacks {', '.join(sorted(missing))}")
    if state["config"] != live["config"]:
        raise ValueError(f"the state was saved with {state['config']}, and this method has {live['config']}")
    check_integer("the saved number of steps", state["steps"], 0)
    tensors, optimizers = state["tensors"], state["optimizers"]
    has_our_stages = isinstance(optimizers, list | tuple) and len(optimizers) == len(live["optimizers"])
    if not (has_our_stages and isinstance(tensors, Mapping) and tensors.keys() == live["tensors"].keys()):
        raise ValueError(f"the state is for another number of blocks than the model's {blocks}, or blocks_per_stage")
    for name, own in live["tensors"].items():
        if not isinstance(saved := tensors[name], Tensor) or saved.shape != own.shape or not saved.isfinite().all():
            raise ValueError(f"the saved {name} is not a finite tensor of shape {tuple(own.shape)}")
    match state["loss_scale"]:
        case (float(value), int(good_steps)) if 0 < value < torch.inf and good_steps >= 0:
            pass
        case other if other is not None:
            raise ValueError(f"the saved loss scale is {other!r}, not a positive number and a count")
