"""The rows of `altopt compare` and `altopt plan`, by family."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import nn

import altopt
from altopt.cli.corpus import Batch
from altopt.cli.method import USUAL_RANK, Method, Section, Setup, Snippet, Training
from altopt.local.splitting import split_model

_TRAINED = "[p for p in model.parameters() if p.requires_grad]"
_ADAMW = f"optimizer = torch.optim.AdamW({_TRAINED}, lr={{lr}}, fused=True)"
_SGD = f"optimizer = torch.optim.SGD({_TRAINED}, lr={{lr}}, weight_decay=0.01)"
_VCAS = f"altopt.vcas.apply(model)\n{_ADAMW}"
_VCAS_HALF = f"altopt.vcas.apply(model, adaptive=False).set_ratios(act=0.5, weight=0.5)\n{_ADAMW}"


def _prepared(method: str, options: str = "", experts: int = 0) -> Snippet:
    return Snippet(f'optimizer = altopt.prepare(model, lr={{lr}}, method="{method}"{options})', experts)


def _galore(name: str, summary: str, options: str = "", method: str = "galore_adamw_8bit") -> Method:
    return Method(name, summary, _prepared(method, "{own_rank}" + options), rank=USUAL_RANK)


def _lora(name: str, summary: str, snippet: Snippet, rate: float = 2e-3, rank: int = 8) -> Method:
    return Method(name, summary, snippet, Section.ADAPTERS, (rate, rate), rank)


def _local(kind: Any, model: nn.Module, setup: Setup, **config: Any) -> Training:
    if setup.accumulate > 1:
        raise ValueError("each block steps on every batch, so it cannot --accumulate")
    if setup.checkpointing:
        raise ValueError("it holds one block's activations at a time, so it has no use for --checkpointing")
    method = kind(model, config | {"weight_decay": 0.0})

    def step(batches: Sequence[Batch]) -> None:
        method.step({"input_ids": batches[0].ids, "labels": batches[0].labels, "attention_mask": batches[0].mask})

    return Training(step, method.optimizers)


def _forward_forward(model: nn.Module, setup: Setup) -> Training:
    return _local(altopt.ForwardForward, model, setup, learning_rate=setup.lr)


def _synthetic(kind: str, model: nn.Module, setup: Setup, **config: Any) -> Training:
    return _local(altopt.SyntheticGradients, model, setup, synthesizer=kind, main_learning_rate=setup.lr, **config)


def _halves(model: nn.Module, setup: Setup) -> Training:
    return _synthetic("head", model, setup, blocks_per_stage=-(-len(split_model(model)[0].blocks) // 2))


_locally = partial(Method, section=Section.LOCAL, rates=(None, None))
BASELINE = Method("adamw", "torch's fused AdamW, the baseline", Snippet(_ADAMW))
FAMILIES = {
    "adamw": [BASELINE],
    "galore": [
        Method("adamw-8bit", "AdamW with 8-bit moments", _prepared("adamw_8bit")),
        _galore("galore-fp32", "AdamW's moments at a low rank", ", low_rank_backward=False", "galore_adamw"),
        _galore("galore-8bit", "8-bit moments at a low rank", ", low_rank_backward=False"),
        _galore("galore-residual", "8-bit GaLore with full-rank updates", ", residual=True"),
        _galore("galore-low-rank", "8-bit GaLore with no whole gradients"),
    ],
    "local": [
        _locally("synthetic-head", "gradients predicted with the model's head", partial(_synthetic, "head")),
        _locally("synthetic-halves", "the same, in two stages of blocks", _halves),
        _locally("synthetic-mlp", "gradients predicted by a small MLP", partial(_synthetic, "mlp")),
        _locally("synthetic-label", "that MLP also sees the next token", partial(_synthetic, "label")),
        _locally("forward-forward", "blocks tell real text from shuffled", _forward_forward),
    ],
    "lora": [
        _lora("lora-adamw", "LoRA with torch's fused AdamW", Snippet(_ADAMW, experts=1)),
        _lora("lora-scaled", "LoRA with preconditioned AdamW", _prepared("scaled_adamw", experts=1)),
        _lora("lora-experts", "the same, with 2 of 4 experts", _prepared("scaled_adamw", experts=4), rank=4),
        _lora("lora-sgd", "LoRA with plain SGD", Snippet(_SGD, experts=1), rate=0.3),
        _lora("lora-scaled-sgd", "LoRA with preconditioned SGD", _prepared("scaled_sgd", experts=1), rate=0.3),
    ],
    "muon": [
        _galore("galore-muon", "Muon at a low rank, no whole gradients", method="galore_muon"),
        Method("muon-fp32", "Muon with fp32 momentum", _prepared("muon", ", state_bits=32")),
        Method("muon-8bit", "Muon with 8-bit momentum", _prepared("muon", ", state_bits=8")),
        Method("muon-4bit", "Muon with 4-bit momentum", _prepared("muon", ", state_bits=4")),
    ],
    "narrow": [
        _galore(f"narrow-{bits}bit", f"galore-muon on weights of {bits} bits", f", weight_bits={bits}", "galore_muon")
        for bits in (8, 4)
    ],
    "vcas": [
        Method("vcas-fixed", "backward on half the samples and rows", Snippet(_VCAS_HALF)),
        Method("vcas-adaptive", "sampling as far as it is safe and pays", Snippet(_VCAS)),
    ],
}
METHODS = [each for section in Section for family in FAMILIES.values() for each in family if each.section is section]
_BY_NAME = {method.name: method for method in METHODS}
SHORT_LIST = ("adamw", "adamw-8bit", "galore-low-rank", "galore-muon", "narrow-4bit", "lora-adamw", "lora-scaled")
_QLORA = _lora("qlora", "LoRA on bitsandbytes' 4-bit weights", Snippet(_ADAMW, experts=1))
_PLANNED = "adamw adamw-8bit galore-8bit galore-low-rank galore-muon muon-8bit muon-4bit narrow-8bit narrow-4bit"
PLANNED = (*map(_BY_NAME.__getitem__, _PLANNED.split()), _BY_NAME["lora-adamw"], _QLORA._replace(has_four_bits=True))
_VARIANTS = (
    "synthetic-halves synthetic-mlp synthetic-label lora-sgd lora-scaled-sgd muon-fp32 muon-8bit narrow-8bit "
    "vcas-adaptive"
)
USUAL = tuple(method.name for method in METHODS if method.name not in _VARIANTS.split())
"""Without `--methods`, these train the built-in model, and the short list trains a pretrained one."""
