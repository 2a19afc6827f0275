"""What one of the Trainer's optimizer names asks for, with its `optim_args` and `optim_target_modules`."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn
from transformers import TrainingArguments
from transformers.trainer_utils import check_target_module_exists

from altopt.hf.recipes import RECIPES, check_launcher, check_options
from altopt.models.kinds import unwrapped_model
from altopt.models.targets import listed, means_all_linear
from altopt.optim.options import check_choice, check_flag

TRAINER_NAMES = {
    **{name + form: name for name in ("galore_adamw", "galore_adamw_8bit") for form in ("", "_layerwise")},
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit"), "adamw_8bit"),
}
"""The recipe for each."""
BACKWARD_PASSES = ("low_rank_backward", "step_in_backward")
_WORDS = {"true": True, "yes": True, "false": False, "no": False, "none": None, "null": None}


class Choice(NamedTuple):
    recipe: str
    options: dict[str, Any]
    backward: str | None
    """One of `BACKWARD_PASSES`, or None for the ordinary one."""


def name_in(args: TrainingArguments) -> str:
    return getattr(args.optim, "value", args.optim)


def chosen(name: str, options: Mapping[str, Any], args: TrainingArguments) -> Choice:
    """`name` is a recipe's or the Trainer's."""
    check_choice("name", name, (*RECIPES, *(each for each in TRAINER_NAMES if each not in RECIPES)))
    options, named = dict(options), TRAINER_NAMES.get(name, name)
    check_choice("method", recipe := options.pop("method", named), tuple(RECIPES))
    if name.startswith("paged"):
        options.setdefault("is_paged", True)
    if recipe != named and "state_bits" in RECIPES[recipe].options:
        options.setdefault("state_bits", 8 if "8bit" in name else 32)
    asked = {key: options.pop(key) for key in BACKWARD_PASSES if key in options}
    for key, value in asked.items():
        check_flag(key, value)
    check_options(recipe, options)
    check_launcher(recipe, args)
    backward = [key for key, value in asked.items() if value]
    if len(backward) > 1:
        raise ValueError("low_rank_backward cannot be combined with step_in_backward, and needs none")
    if name.endswith("_layerwise") and not backward:
        reads_gradients = args.max_grad_norm or args.fp16 or (args.world_size > 1 and not args.fsdp)
        is_projected = recipe.startswith("galore") and not options.get("residual")
        backward = [key for key in BACKWARD_PASSES[not (reads_gradients and is_projected) :] if key not in asked]
    return Choice(recipe, options, next(iter(backward), None))


def chosen_by(args: TrainingArguments, model: nn.Module | None) -> Choice:
    options = parsed(args.optim_args)
    if targets := args.optim_target_modules:
        if "target_modules" in options:
            raise ValueError("optim_args has target_modules, and optim_target_modules is set too; keep one of them")
        options["target_modules"] = [*listed(targets), *_the_trainers_targets(model, targets)]
    return chosen(name_in(args), options, args)


def parsed(optim_args: str | None) -> dict[str, Any]:
    """From text such as "rank=16, scale=1, low_rank_backward=true"."""
    options: dict[str, Any] = {}
    for item in filter(str.strip, (optim_args or "").split(",")):
        key, equals, value = (part.strip().strip("'\"") for part in item.partition("="))
        if not (key and equals and value) or "=" in value:
            raise ValueError(f"optim_args is key=value pairs with commas between them, and {item.strip()!r} is none")
        if key in options:
            raise ValueError(f"optim_args sets {key} twice")
        options[key] = value if key == "target_modules" else _typed(value)
    return options


def _typed(text: str) -> Any:
    with contextlib.suppress(ValueError):
        return int(number) if (number := float(text)).is_integer() else number
    return _WORDS.get(text.lower(), text)


def _the_trainers_targets(model: nn.Module | None, targets: str | list[str]) -> list[str]:
    """A pattern for exactly the layers that it would take: by any part of a name, and for "all-linear" the head too."""
    if model is None:
        return []
    model = unwrapped_model(model)
    takes_all = isinstance(targets, str) and means_all_linear(targets) and "linear" in targets
    trained = {name for name, param in model.named_parameters() if param.requires_grad}
    layers = [
        name for name, each in model.named_modules() if isinstance(each, nn.Linear) and f"{name}.weight" in trained
    ]
    names = [re.escape(f"{name}.weight") for name in layers if takes_all or check_target_module_exists(targets, name)]
    return [f"({'|'.join(names)})"] if names else []
