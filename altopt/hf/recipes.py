"""How each named optimizer is built from a model and `TrainingArguments`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import TrainingArguments

from altopt.galore import AdamW8bit, GaLoreAdamW, galore_param_groups
from altopt.lora import ScaledAdamW, ScaledSGD, lora_param_groups
from altopt.models.kinds import unwrapped_model
from altopt.models.matrices import filled_groups
from altopt.muon import Muon, muon_param_groups
from altopt.optim.options import check_choice
from altopt.optim.slots import WHAT_WORKS, Group


class _Recipe(NamedTuple):
    optimizer: Callable[..., Optimizer]
    options: tuple[str, ...]
    groups: Callable[..., list[Group]]
    group_options: tuple[str, ...] = ()


def _one_group(model: nn.Module) -> list[Group]:
    return filled_groups(model, {}, [{}])


_COMMON = ("stochastic_rounding", "backend")
_EIGHT_BIT = ("min_8bit_size", "percentile_clipping", "is_paged", *_COMMON)
_PROJECTION = ("rank", "update_proj_gap", "scale", "proj_type", "refresh", "residual", "residual_limiter")
_GALORE = (*_PROJECTION, "target_modules", "embeddings", "lr")
_SCALED = ("optimizer_reg", *_COMMON)
_LORA = ("b_lr_ratio",)
_MUON = ("state_bits", "momentum", "nesterov", "ns_coefficients", "ns_steps", "ns_dtype", *_COMMON)
RECIPES = {
    "galore_adamw_8bit": _Recipe(AdamW8bit, _EIGHT_BIT, galore_param_groups, _GALORE),
    "galore_adamw": _Recipe(GaLoreAdamW, ("correct_bias", *_COMMON), galore_param_groups, _GALORE),
    "adamw_8bit": _Recipe(AdamW8bit, _EIGHT_BIT, _one_group),
    "scaled_adamw": _Recipe(
        ScaledAdamW, ("correct_bias", "simultaneous", "state_bits", *_SCALED), lora_param_groups, _LORA
    ),
    "muon": _Recipe(Muon, (*_MUON, "embeddings"), muon_param_groups, ("target_modules", "adjust_lr_fn", "lr")),
    "scaled_sgd": _Recipe(ScaledSGD, _SCALED, lora_param_groups, _LORA),
}
_IN_THE_ARGUMENTS = {
    "lr": "learning_rate",
    "betas": "adam_beta1 and adam_beta2",
    "eps": "adam_epsilon",
    "weight_decay": "weight_decay",
}


def check_options(name: str, options: Iterable[str]) -> None:
    known = RECIPES[name].group_options + RECIPES[name].options
    for option in options:
        if option not in known:
            setting = _IN_THE_ARGUMENTS.get(option)
            advice = f"set {setting} in the TrainingArguments" if setting else f"it takes {', '.join(known)}"
            raise TypeError(f"{name!r} has no option {option!r}; {advice}")


def check_launcher(name: str, args: TrainingArguments) -> None:
    if (getattr(args, "fsdp_plugin_args", None) or {}).get("fsdp_version") == 1:
        raise ValueError(f"FSDP1 flattens the parameters; {WHAT_WORKS}. Set fsdp_config={{'version': 2}}")
    plugin = getattr(args, "deepspeed_plugin", None)
    if (plugin or args.deepspeed) and name != "adamw_8bit":
        raise ValueError(f"DeepSpeed flattens the parameters, and {name!r} needs their shapes; {WHAT_WORKS}")
    config = plugin.deepspeed_config if plugin else {}
    if config.get("zero_optimization", {}).get("stage") == 3:
        raise ValueError(f"DeepSpeed's ZeRO-3 takes over the parameters; {WHAT_WORKS}")
    if "optimizer" in config:
        raise ValueError("DeepSpeed would build its config's 'optimizer' in place of altopt's; delete that section")


def build(
    name: str, model: nn.Module, args: TrainingArguments, options: Mapping[str, Any], own_keys: Mapping[Tensor, Group]
) -> Optimizer:
    """`own_keys` are the group keys that the Trainer has for single parameters, such as no decay."""
    # Accelerate's launcher can switch FSDP1 on without the arguments knowing.
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
        raise ValueError(f"FSDP1 flattens the parameters; {WHAT_WORKS}")
    recipe, options = RECIPES[name], dict(options)
    model = unwrapped_model(model)  # Under torch.compile, names would gain a prefix.
    keeps_fp32 = recipe.optimizer is AdamW8bit and options.get("embeddings") is None
    groups = recipe.groups(model, **{key: options.pop(key) for key in recipe.group_options if key in options})
    # Read only now: a hyperparameter search changes `args` between runs.
    options |= {"lr": args.learning_rate, "weight_decay": args.weight_decay}
    adam = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    if recipe.optimizer is Muon:
        check_choice("embeddings", embeddings := options.pop("embeddings", None), (None, "fp32", "8bit"))
        groups = [group if group["use_muon"] else group | adam for group in groups]
        keeps_fp32 = embeddings != "8bit"
    elif recipe.optimizer is not ScaledSGD:
        options |= adam
    tables = [module.weight for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    in_fp32 = {table: {**own_keys.get(table, {}), "state_bits": 32} for table in tables if keeps_fp32}
    return recipe.optimizer(list(_split(groups, {**own_keys, **in_fp32})), **options)


def _split(groups: list[Group], own_keys: Mapping[Tensor, Group]) -> Iterator[Group]:
    for group in groups:
        parts: dict[str, Group] = {}
        for name, param in zip(group["param_names"], group["params"], strict=True):
            own = own_keys.get(param, {})
            part = parts.setdefault(repr(own), group | own | {"params": [], "param_names": []})
            part["params"].append(param)
            part["param_names"].append(name)
        yield from parts.values()
