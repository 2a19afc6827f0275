"""The rows of `altopt compare` and `altopt plan`, by family."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import nn

import altopt
from altopt.cli.corpus import Batch
from altopt.cli.method import Method, Recipe, Section, Setup, Training
from altopt.kernels.lora.spec import MAX_RANK
from altopt.local.splitting import split_model

_TRAINED = "[p for p in model.parameters() if p.requires_grad]"
_ADAMW = f"optimizer = torch.optim.AdamW({_TRAINED}, lr={{lr}}, weight_decay=0.0, fused=True)"
_SGD = f"optimizer = torch.optim.SGD({_TRAINED}, lr={{lr}})"
_EVERYWHERE = "built-in pretrained plan"


def _galore(name: str, options: str = "gap=50", more: str = "") -> Recipe:
    groups = f"altopt.galore_param_groups(model, {{rank}}, scale=1, update_proj_{options})"
    return Recipe(f"optimizer = altopt.{name}({groups}, {{lr}}, weight_decay=0.0){more}")


def _muon(bits: int) -> Recipe:
    groups = "altopt.muon_param_groups(model, lr={lr})"
    return Recipe(f"optimizer = altopt.Muon({groups}, {{lr}} / 4, weight_decay=0.0, state_bits={bits})")


def _scaled(name: str, experts: int = 1) -> Recipe:
    return Recipe(f"optimizer = altopt.{name}(altopt.lora_param_groups(model), {{lr}}, optimizer_reg=1e-2)", experts)


def _quarter(width: int) -> int:
    return max(1, width // 4)


def _thin(width: int) -> int:
    return min(64, _quarter(width))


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
    rates = {"learning_rate": setup.lr, "head_learning_rate": 16 * setup.lr}
    return _local(altopt.ForwardForward, model, setup, threshold="auto", centered=True, **rates)


def _synthetic(kind: str, model: nn.Module, setup: Setup, **config: Any) -> Training:
    if kind != "head":  # These synthesizers have nothing to start from, and must learn fast.
        config["synth_learning_rate"] = 1e-3
    return _local(altopt.SyntheticGradients, model, setup, synthesizer=kind, main_learning_rate=setup.lr, **config)


def _halves(model: nn.Module, setup: Setup) -> Training:
    blocks = len(split_model(model)[0].blocks)
    # A pretrained head reads the middle of its model badly, and following that at full speed undoes the model.
    scale = 0.003 if setup.pretrained else 1.0
    return _synthetic("head", model, setup, blocks_per_stage=-(-blocks // 2), prediction_rate_scale=scale)


_projected = partial(Method, rates=(4e-3, 2e-4), rank=_quarter)
_locally = partial(Method, section=Section.LOCAL)
_adapters = partial(Method, section=Section.ADAPTERS, rank=8)
_scaled_adapters = partial(_adapters, rates=(2e-3, 4e-4), highest_rank=MAX_RANK)
_HALF = "altopt.vcas.apply(model, adaptive=False).set_ratios(act=0.5, weight=0.5)\n"
_ADAPTIVE = "altopt.vcas.apply(model, adaptive=True)\n"
BASELINE = Method("adamw", "torch's fused AdamW, the baseline", Recipe(_ADAMW), _EVERYWHERE)
FAMILIES = {
    "adamw": [BASELINE],
    "galore": [
        Method(
            "adamw-8bit",
            "AdamW with 8-bit moments",
            Recipe("optimizer = altopt.AdamW8bit(model.named_parameters(), {lr}, weight_decay=0.0)"),
            _EVERYWHERE,
        ),
        _projected("galore-fp32", "AdamW's moments at a low rank", _galore("GaLoreAdamW")),
        _projected("galore-8bit", "8-bit moments at a low rank", _galore("AdamW8bit"), "built-in plan"),
        _projected(
            "galore-residual",
            "8-bit GaLore with full-rank updates",
            _galore("AdamW8bit", "gap=50, residual=True"),
            "built-in pretrained",
        ),
        _projected(
            "galore-low-rank",
            "8-bit GaLore with no whole gradients",
            _galore("AdamW8bit", "gap=10, embeddings='project'", "\naltopt.low_rank_backward(model, optimizer)"),
            _EVERYWHERE,
            rates=(4e-3, 5e-4),
            rank=_thin,
        ),
    ],
    "local": [
        _locally("synthetic-head", "gradients predicted with the model's head", partial(_synthetic, "head")),
        _locally("synthetic-halves", "the same, in two stages of blocks", _halves, "", rates=(4e-3, 4e-4)),
        _locally("synthetic-mlp", "gradients predicted by a small MLP", partial(_synthetic, "mlp"), ""),
        _locally("synthetic-label", "that MLP also sees the next token", partial(_synthetic, "label"), ""),
        _locally("forward-forward", "blocks tell real text from shuffled", _forward_forward, rates=(1e-3, 2.5e-5)),
    ],
    "lora": [
        _adapters("lora-adamw", "LoRA with torch's fused AdamW", Recipe(_ADAMW, 1), _EVERYWHERE, rates=(2e-3, 2e-3)),
        _scaled_adapters(
            "lora-scaled", "LoRA with preconditioned AdamW", _scaled("ScaledAdamW"), "built-in pretrained"
        ),
        _scaled_adapters("lora-experts", "the same, with 2 of 4 experts", _scaled("ScaledAdamW", 4), rank=4),
        _adapters("lora-sgd", "LoRA with plain SGD", Recipe(_SGD, 1), "", rates=(0.3, 0.3)),
        _scaled_adapters("lora-scaled-sgd", "LoRA with preconditioned SGD", _scaled("ScaledSGD"), "", rates=(0.3, 0.3)),
    ],
    "muon": [
        Method("muon-fp32", "Muon with fp32 momentum", _muon(32), "", rates=(8e-3, 4e-4)),
        Method("muon-8bit", "Muon with 8-bit momentum", _muon(8), "plan", rates=(8e-3, 4e-4)),
        Method("muon-4bit", "Muon with 4-bit momentum", _muon(4), "built-in plan", rates=(8e-3, 4e-4)),
    ],
    "vcas": [
        Method("vcas-fixed", "backward on half the samples and rows", Recipe(_HALF + _ADAMW)),
        Method("vcas-adaptive", "sampling as far as it is safe and pays", Recipe(_ADAPTIVE + _ADAMW), ""),
    ],
}
METHODS = [each for section in Section for family in FAMILIES.values() for each in family if each.section is section]
"""They are in the order of the table."""
