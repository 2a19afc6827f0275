"""What a row of `altopt compare` and `altopt plan` is."""

import enum
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

import altopt
from altopt.cli.corpus import Batch, scored_in, summed_loss
from altopt.recipes import choose

USUAL_RANK = choose({}).options["rank"]


class Section(enum.Enum):
    """A part of the table. Its value is the heading."""

    FULL = "Training every weight by backpropagation"
    LOCAL = "Local learning: no gradient crosses between blocks"
    ADAPTERS = "Training LoRA adapters on a frozen model"


class Setup(NamedTuple):
    lr: float | None
    rank: int | None = None
    pretrained: bool = True
    accumulate: int = 1
    checkpointing: bool = False


class Training(NamedTuple):
    step: Callable[[Sequence[Batch]], object]
    optimizers: Sequence[Optimizer]
    """Their rates are scheduled, their `step` is timed, and their state is counted."""


@dataclass(frozen=True)
class Snippet:
    """Lines of Python that make `optimizer` for `model`. `compare` runs the very text that `plan` prints."""

    template: str
    """It has `{lr}` to fill in, and `{own_rank}`, an argument that is left out for `prepare`'s usual rank."""
    experts: int = 0
    """With one, plain LoRA adapters are added first; with more, a mixture of them."""

    def lines(self, setup: Setup) -> str:
        shape = f"num_experts={self.experts}, top_k={min(self.experts, 2)}, rank={{rank}}, alpha=2 * {{rank}}"
        adapters = f'altopt.add_moe_lora(model, "all-linear", {shape})\n' * bool(self.experts)
        if self.experts == 1 and setup.pretrained:  # LoRA as its users have it is the fair baseline.
            config = 'peft.LoraConfig(r={rank}, lora_alpha=2 * {rank}, target_modules="all-linear")'
            adapters = f"model = peft.get_peft_model(model, {config})\n"
        elif self.experts == 1:  # A single expert is always chosen, with a gate of 1, which is plain LoRA.
            adapters += '[p.requires_grad_(False) for name, p in model.named_parameters() if name.endswith(".gate")]\n'
        own_rank = f", rank={setup.rank}" * (setup.rank != USUAL_RANK)
        return (adapters + self.template).format(lr=setup.lr, rank=setup.rank, own_rank=own_rank)

    def __call__(self, model: nn.Module, setup: Setup) -> Training:
        uses_peft = "peft." in (lines := self.lines(setup))
        if uses_peft and not find_spec("peft"):
            raise ValueError("it needs peft: pip install 'altopt[hf]'")
        names: dict = {"altopt": altopt, "torch": torch, "peft": uses_peft and import_module("peft"), "model": model}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT puts this right by itself, for GPT-2's layers.
            exec(lines, names)

        def step(batches: Sequence[Batch]) -> None:
            """The Hugging Face Trainer takes the same step by default: every scored token weighs the same."""
            for batch in batches:
                (summed_loss(model, batch.ids, batch.labels) / scored_in(batches)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
            names["optimizer"].step()
            names["optimizer"].zero_grad()

        return Training(step, [names["optimizer"]])


class Method(NamedTuple):
    """It is pickled for the process that trains it, so it holds no lambda."""

    name: str
    summary: str
    """What it is, for a newcomer, in at most 42 characters."""
    prepare: Callable[[nn.Module, Setup], Training]
    """A `ValueError` or `TypeError` from it is shown as the reason why the method cannot train this model."""
    section: Section = Section.FULL
    rates: tuple[float | None, float | None] = (4e-3, 1e-4)
    """The default peak rates for the built-in model and for a pretrained one: AdamW's, or None for its own."""
    rank: int | None = None
    """The default rank, but at most a quarter of the model's width. None for a method without one."""
    has_four_bits: bool = False
    """Whether bitsandbytes has quantized the frozen linear layers. Only `plan` has such a row."""

    @property
    def is_narrow(self) -> bool:
        """If so, it is prepared before its model goes to the device."""
        return "weight_bits" in getattr(self.prepare, "template", "")

    def setup(self, options: Any, width: int) -> Setup:
        """The user's options, with this method's defaults for those that were not given."""
        rank, pretrained = self.rank and (options.rank or min(self.rank, max(1, width // 4))), bool(options.model)
        return Setup(options.lr or self.rates[pretrained], rank, pretrained, options.accumulate, options.checkpointing)
