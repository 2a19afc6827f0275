"""LLaMA-Factory's `use_galore`, under `altopt run`.

It builds galore-torch's optimizer itself, and has no place for a plugin. So its settings are rewritten, as soon as they
are parsed, into the Trainer's own for GaLore, which `install` then answers.
"""

import functools
from collections.abc import Collection
from typing import Any

from transformers.training_args import OptimizerNames

from altopt._compat import LLAMA_FACTORY_PARSE
from altopt.hf.choice import TRAINER_NAMES, name_in
from altopt.hf.optim_args import with_options
from altopt.hf.swap import install

_OPTIONS = {
    "galore_rank": "rank",
    "galore_update_interval": "update_proj_gap",
    "galore_scale": "scale",
    "galore_proj_type": "proj_type",
}


def take_over_galore(parser: Any) -> None:
    """`parser` is the module `llamafactory.hparams.parser`."""
    parse = getattr(parser, LLAMA_FACTORY_PARSE)

    @functools.wraps(parse)
    def parse_and_rewrite(args: Any = None) -> Any:
        _, _, training, finetuning, _ = result = parse(args := parser.read_args(args))
        if finetuning.use_galore:
            _rewrite(training, finetuning, {word.partition("=")[0].lstrip("-").replace("-", "_") for word in args})
        return result

    setattr(parser, LLAMA_FACTORY_PARSE, parse_and_rewrite)


def _rewrite(training: Any, finetuning: Any, written: Collection[str]) -> None:
    """Given a method or options, `altopt run` has `prepare`'s defaults for the settings that are not `written`."""
    name, is_tuned = name_in(training), bool(install().options)
    is_8bit = TRAINER_NAMES.get(name) == "adamw_8bit"
    if not (is_tuned or is_8bit or name in ("adamw_torch", "adamw_torch_fused")):
        raise ValueError(f"altopt has no GaLore with optim: {name}; set optim to adamw_torch or adamw_8bit")
    if training.optim_target_modules:
        raise ValueError("use_galore takes its layers from galore_target; delete optim_target_modules")
    given = {ours: getattr(finetuning, key) for key, ours in _OPTIONS.items() if key in written}
    defaults = {ours: getattr(finetuning, key) for key, ours in _OPTIONS.items()}
    defaults |= {"is_paged": True} if name.startswith("paged") else {}
    training.optim_args = with_options(training.optim_args, given, {} if is_tuned else defaults)
    training.optim = OptimizerNames("galore_adamw" + "_8bit" * is_8bit + "_layerwise" * finetuning.galore_layerwise)
    if finetuning.galore_target != ["all"]:
        training.optim_target_modules = finetuning.galore_target
    finetuning.use_galore = False
