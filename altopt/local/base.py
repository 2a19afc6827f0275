"""What Forward-Forward and Synthetic Gradients share: the frame of a step, devices and saved state."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from altopt.local.config import Config
from altopt.local.defaults import Values
from altopt.local.language import NextToken
from altopt.local.pieces import Block, evaluating, in_turn, writable
from altopt.local.runtime import Runtime
from altopt.local.saved import FORMAT_VERSION, check_header, check_stages
from altopt.local.splitting import split_model
from altopt.local.stage import Stage
from altopt.local.task import Batch
from altopt.local.traits import Traits, read_traits
from altopt.optim.capture import refuse_graph_capture

Settings = TypeVar("Settings", bound=Config)
Item = TypeVar("Item")
_STRUCTURE = ("blocks_per_stage", "synthesizer")
"""The settings that decide which optimizers and tensors a method has."""


class LocalMethod(Generic[Settings]):
    """A subclass names its defaults, makes its stages in `_build`, and trains on one batch in `_train`."""

    _name: ClassVar[str]

    def __init__(self, model: nn.Module, given: Settings) -> None:
        self.model = model
        self.metrics: dict[str, float] = {}
        """The figures of the last step, for this process's batch."""
        self.steps = 0
        self._given = given
        self._pieces, self._task = split_model(model)
        self._device = self._pieces.device
        self._runtime = Runtime(model, given.backend)
        self._loaded_scale: tuple[float, int] | None = None
        self._was_loaded = self._optimizers_are_held = False
        self._traits = self._read_traits()
        config = given._filled(self._defaults(given, self._traits))
        own, self._stages = self._build(config)
        self._use(config, own)
        self._runtime.share(own)

    @staticmethod
    def _defaults(given: Any, traits: Traits | None) -> Values:
        raise NotImplementedError

    @staticmethod
    def _defaults_of_format_1(given: Any, traits: Traits | None) -> Values:
        raise NotImplementedError

    def _build(self, config: Settings) -> tuple[nn.Module, list[Stage]]:
        """The weights and buffers that belong to the method, and the stages. The method itself does not change."""
        raise NotImplementedError

    def _use(self, config: Settings, own: nn.Module) -> None:
        self._config, self._own = config, own

    def _read_traits(self) -> Traits | None:
        return read_traits(self._pieces) if isinstance(self._task, NextToken) else None

    @property
    def config(self) -> Settings:
        """Every setting, parsed: as it was given, or else as it was chosen or loaded."""
        return self._config

    @property
    def optimizers(self) -> list[Optimizer]:
        """The optimizers, for schedulers: each stage's, the head's, and then the synthesizers' if there are any."""
        self._optimizers_are_held = True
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
        if self.steps == 0:
            self._before_the_first_step()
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

    def _before_the_first_step(self) -> None:
        """Choose the rates again, since weights may have been loaded, or come from another process, in the meantime."""
        self._traits = self._read_traits()
        config = self._given._filled(self._defaults(self._given, self._traits))
        if self._was_loaded or config == self._config:
            return
        if self._optimizers_are_held:
            raise ValueError(
                "the model's weights have changed since the method chose its rates, and a scheduler may hold those. "
                "Load the weights before making the method, or give the rates in its config"
            )
        for stage, chosen in zip(self._stages, self._build(config)[1], strict=True):
            stage.lr = stage.optimizer.param_groups[0]["lr"] = chosen.lr
        self._config = config

    def predict(self, inputs: Mapping[str, Tensor] | Tensor) -> Tensor:
        """A score for each class, or for each next token; the highest is the prediction. Nothing trains."""
        with evaluating(self.model), self._runtime.autocast():
            return self._scores(*self._task.read_inputs(inputs))

    def _scores(self, inputs: Tensor, mask: Tensor | None) -> Tensor:
        hidden, blocks = self._pieces.start(inputs, mask)
        leading = inputs.shape if isinstance(self._task, NextToken) else inputs.shape[:1]
        return self._pieces.logits(in_turn(blocks, hidden).flatten(0, len(leading) - 1)).view(*leading, -1)

    def _start(self, inputs: Tensor, mask: Tensor | None) -> tuple[Tensor, list[Block]]:
        """The first stage's input, and each stage as a function of the hidden states."""
        hidden, blocks = self._pieces.start(inputs, mask)
        stages = by_stage(self._as_run(blocks), self._config)
        return hidden, [functools.partial(in_turn, (writable, *each)) for each in stages]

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
            for stage in self._stages:
                stage.optimizer.load_state_dict(stage.optimizer.state_dict())

    def state_dict(self) -> dict[str, Any]:
        """All but the model's own weights, as tensors and plain values. It is the same in every process."""
        return {
            "format_version": FORMAT_VERSION,
            "method": self._name,
            "config": self._config._choices(),
            "steps": self.steps,
            "optimizers": [stage.optimizer.state_dict() for stage in self._stages],
            "tensors": dict(self._own.state_dict()),
            "loss_scale": self._runtime.loss_scale or self._loaded_scale,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take in the whole state, or raise `ValueError` and change nothing. It decides what the config left open."""
        check_header(state, self.state_dict())
        config = self._resumed_config(state)
        is_alike = all(config._choices().get(key) == self._config._choices().get(key) for key in _STRUCTURE)
        own, stages = (self._own, self._stages) if is_alike else self._build(config)
        check_stages(state, own, len(stages), len(self._pieces.blocks))
        for stage, saved in zip(stages, state["optimizers"], strict=True):
            stage.new_optimizer().load_state_dict(saved)  # A rehearsal, so that a late refusal changes no early block.
        self._refuse_stale_schedulers(config)
        if not is_alike:
            self._replace_stages(stages, config)
        self._use(config, own)
        for stage, saved in zip(self._stages, state["optimizers"], strict=True):
            stage.optimizer.load_state_dict(saved)
        self._own.load_state_dict(state["tensors"])
        self.steps, self.metrics, self._was_loaded = state["steps"], {}, True
        self._loaded_scale = state["loss_scale"]
        self._restore_loss_scale()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_given" not in state:  # Release 0.1.0 chose nothing, so its pickles are as if they had been given all.
            self._given, self._traits, self._was_loaded, self._optimizers_are_held = self._config, None, True, True
            self._config = self._given._filled(self._defaults_of_format_1(self._given, None))
            vars(self._runtime).update(backend=self._config.backend, _group=None)
            for stage in self._stages:
                stage.lr = vars(stage).pop("_lr")

    def _resumed_config(self, state: Mapping[str, Any]) -> Settings:
        saved = dataclasses.replace(self._given, **state["config"])._choices()
        config = self._given._filled(saved)
        if (ours := config._choices().get("synthesizer")) != (theirs := saved.get("synthesizer")):
            raise ValueError(f"the state was saved with the synthesizer {theirs!r}, and this method was given {ours!r}")
        return config._filled(self._defaults_of_format_1(config, self._traits))  # A later format leaves nothing open.

    def _refuse_stale_schedulers(self, config: Settings) -> None:
        """A scheduler copies the rates when it is made, and would bring back those that were chosen then."""
        is_scheduled = any("initial_lr" in stage.optimizer.param_groups[0] for stage in self._stages)
        rates = {key: getattr(config, key) for key in vars(config) if key.endswith("learning_rate")}
        if is_scheduled and any(getattr(self._config, key) != rate for key, rate in rates.items()):
            raise ValueError(
                "the state was made under other rates than this method has chosen, and a scheduler holds the latter. "
                f"Load it before making the schedulers, or give {rates} in the config"
            )

    def _replace_stages(self, stages: list[Stage], config: Settings) -> None:
        if len(stages) == len(self._stages):
            for live, stage in zip(self._stages, stages, strict=True):
                live.become(stage)
        elif self._optimizers_are_held:
            raise ValueError(
                f"the state has {len(stages)} optimizers, and a scheduler may hold this method's {len(self._stages)}. "
                f"Load it before reading method.optimizers, or give blocks_per_stage={config.blocks_per_stage}"
            )
        else:
            self._stages = stages

    def _restore_loss_scale(self) -> None:
        """The state may be loaded before or after `set_accelerator`."""
        if self._loaded_scale is not None and self._runtime.scaler:
            self._runtime.load_loss_scale(*self._loaded_scale)
            self._loaded_scale = None


def by_stage(by_block: Sequence[Item], config: Config) -> list[Sequence[Item]]:
    size = cast(int, config.blocks_per_stage)
    return [by_block[first : first + size] for first in range(0, len(by_block), size)]
