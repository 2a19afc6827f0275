"""What a Trainer's arguments ask for: one of its optimizer names, `optim_args`, `optim_target_modules`, a launcher."""

import re
from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import TrainingArguments
from transformers.trainer_utils import check_target_module_exists

from altopt.models.kinds import unwrapped_model
from altopt.models.targets import listed, means_all_linear
from altopt.narrow.tensor import NOT_UNDER_FSDP
from altopt.optim.options import check_choice
from altopt.optim.slots import WHAT_WORKS
from altopt.recipes import BACKWARD_PASSES, METHODS, Choice, choose, parsed

TRAINER_NAMES = {
    **{name + form: name for name in ("galore_adamw", "galore_adamw_8bit") for form in ("", "_layerwise")},
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit"), "adamw_8bit"),
}
"""The method for each of the Trainer's own names."""


def name_in(args: TrainingArguments) -> str:
    return getattr(args.optim, "value", args.optim)


def settings_in(args: TrainingArguments) -> dict[str, Any]:
    """Read them as late as possible: a hyperparameter search changes `args` between runs."""
    adam = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    return {"lr": args.learning_rate, "weight_decay": args.weight_decay, **adam}


def chosen(name: str | None, options: Mapping[str, Any], args: TrainingArguments) -> Choice:
    """With a `name`, a method's or the Trainer's, the defaults are the classes'. Without one they are `prepare`'s."""
    choice = choose(options) if name is None else _by_name(name, dict(options), args)
    _check_launcher(choice, args)
    return choice


def options_in(args: TrainingArguments, model: nn.Module | None) -> dict[str, Any]:
    options = parsed(args.optim_args)
    if targets := args.optim_target_modules:
        if "target_modules" in options:
            raise ValueError("optim_args has target_modules, and optim_target_modules is set too; keep one of them")
        options["target_modules"] = [*listed(targets), *_the_trainers_targets(model, targets)]
    return options


def refuse_the_trainers_options(args: TrainingArguments) -> None:
    for unread in ("optim_args", "optim_target_modules"):
        if getattr(args, unread):
            raise ValueError(
                f"{unread} configures the optimizer that args.optim names, and would be ignored; pass options such as "
                "rank=128 to altopt.hf.optimizer or attach, or call altopt.hf.install() in their place"
            )


def _by_name(name: str, options: dict[str, Any], args: TrainingArguments) -> Choice:
    check_choice("name", name, (*METHODS, *(each for each in TRAINER_NAMES if each not in METHODS)))
    named = TRAINER_NAMES.get(name, name)
    check_choice("method", method := options.setdefault("method", named), tuple(METHODS))
    if name.startswith("paged"):
        options.setdefault("is_paged", True)
    if method != named and "state_bits" in METHODS[method].options:
        options.setdefault("state_bits", 8 if "8bit" in name else 32)
    choice = choose(options, tuned=False)
    if choice.backward or not name.endswith("_layerwise"):
        return choice
    reads_gradients = args.max_grad_norm or args.fp16 or (args.world_size > 1 and not args.fsdp)
    needs_low_rank = reads_gradients and METHODS[method].projects and not options.get("residual")
    return choice._replace(
        backward=next((key for key in BACKWARD_PASSES[not needs_low_rank :] if key not in options), None)
    )


def _check_launcher(choice: Choice, args: TrainingArguments) -> None:
    method = choice.method
    if choice.narrowing and args.fsdp:
        raise ValueError(NOT_UNDER_FSDP)
    if (getattr(args, "fsdp_plugin_args", None) or {}).get("fsdp_version") == 1:
        raise ValueError(f"FSDP1 flattens the parameters; {WHAT_WORKS}. Set fsdp_config={{'version': 2}}")
    plugin = getattr(args, "deepspeed_plugin", None)
    if (plugin or args.deepspeed) and method != "adamw_8bit":
        raise ValueError(f"DeepSpeed flattens the parameters, and {method!r} needs their shapes; {WHAT_WORKS}")
    config = plugin.deepspeed_config if plugin else {}
    if config.get("zero_optimization", {}).get("stage") == 3:
        raise ValueError(f"DeepSpeed's ZeRO-3 takes over the parameters; {WHAT_WORKS}")
    if "optimizer" in config:
        raise ValueError("DeepSpeed would build its config's 'optimizer' in place of altopt's; delete that section")


def _the_trainers_targets(model: nn.Module | None, targets: str | list[str]) -> list[str]:
    """A pattern for exactly the layers that the Trainer takes: by any part of a name, and for "all-linear" the head."""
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
