"""altopt's optimizers, configured by `TrainingArguments`."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer
from transformers import Trainer, TrainingArguments

from altopt._models import unwrapped_model
from altopt.galore import AdamW8bit, GaLoreAdamW, galore_param_groups
from altopt.lora import ScaledAdamW, ScaledSGD, lora_param_groups
from altopt.muon import Muon, muon_param_groups
from altopt.optim.options import check_choice

Groups = list[dict[str, Any]]


class _Recipe(NamedTuple):
    optimizer: Callable[..., Optimizer]
    options: tuple[str, ...]
    groups: Callable[..., Groups]
    group_options: tuple[str, ...] = ()


def _one_group(model: nn.Module) -> Groups:
    named = {name: param for name, param in model.named_parameters() if param.requires_grad}
    return [{"params": list(named.values()), "param_names": list(named)}]


_COMMON = ("stochastic_rounding", "backend")
_EIGHT_BIT = ("min_8bit_size", "percentile_clipping", "is_paged", *_COMMON)
_PROJECTION = ("rank", "update_proj_gap", "scale", "proj_type", "refresh", "residual", "residual_limiter")
_GALORE = (*_PROJECTION, "target_modules", "embeddings", "lr")
_SCALED = ("optimizer_reg", *_COMMON)
_LORA = ("b_lr_ratio",)
_MUON = ("state_bits", "momentum", "nesterov", "ns_coefficients", "ns_steps", "ns_dtype", *_COMMON)
_RECIPES = {
    "galore_adamw_8bit": _Recipe(AdamW8bit, _EIGHT_BIT, galore_param_groups, _GALORE),
    "galore_adamw": _Recipe(GaLoreAdamW, ("correct_bias", *_COMMON), galore_param_groups, _GALORE),
    "adamw_8bit": _Recipe(AdamW8bit, _EIGHT_BIT, _one_group),
    "scaled_adamw": _Recipe(
        ScaledAdamW, ("correct_bias", "simultaneous", "state_bits", *_SCALED), lora_param_groups, _LORA
    ),
    "muon": _Recipe(Muon, (*_MUON, "embeddings"), muon_param_groups, ("target_modules", "adjust_lr_fn", "lr")),
    "scaled_sgd": _Recipe(ScaledSGD, _SCALED, lora_param_groups, _LORA),
}
_ELSEWHERE = {
    "lr": "set learning_rate in the TrainingArguments",
    "betas": "set adam_beta1 and adam_beta2 in the TrainingArguments",
    "eps": "set adam_epsilon in the TrainingArguments",
    "weight_decay": "set weight_decay in the TrainingArguments",
    "low_rank_backward": "give the Trainer callbacks=[altopt.hf.LowRankBackward()]",
    "step_in_backward": "give the Trainer callbacks=[altopt.hf.StepInBackward()]",
}
_WHAT_WORKS = "altopt works on one device, with DDP, and with FSDP2 (fsdp_config={'version': 2})"


def optimizer(name: str, args: TrainingArguments, **options: Any) -> tuple[type, dict[str, Any]]:
    """The value for `Trainer(optimizer_cls_and_kwargs=...)`.

    The rate, betas, epsilon and decay come from `args`. Norms and biases do not decay. Embeddings keep fp32 moments,
    unless `embeddings` says otherwise. `lr` is the rate of the projected or orthogonalised weights alone.

    Args:
        name: "galore_adamw_8bit", "galore_adamw", "adamw_8bit", "muon", "scaled_adamw" or "scaled_sgd".
        options: Further arguments of that optimizer, and of the function that makes its groups.
    """
    if isinstance(name, str) and name.removesuffix("_layerwise") in _RECIPES.keys() - {name}:
        raise ValueError(f"for {name!r}, leave out '_layerwise' and {_ELSEWHERE['step_in_backward']}")
    check_choice("name", name, tuple(_RECIPES))
    if not isinstance(args, TrainingArguments):
        raise TypeError(f"args must be the Trainer's TrainingArguments, not {type(args).__name__}")
    known = _RECIPES[name].group_options + _RECIPES[name].options
    for option in options:
        if option not in known:
            advice = _ELSEWHERE.get(option, f"it takes {', '.join(known)}")
            raise TypeError(f"{name!r} has no option {option!r}; {advice}")
    _check_arguments(args)
    return _Factory, {"name": name, "args": args, **options}


def _check_arguments(args: TrainingArguments) -> None:
    if args.deepspeed or getattr(args, "deepspeed_plugin", None):
        raise ValueError(f"DeepSpeed flattens the parameters, and takes over their state; {_WHAT_WORKS}")
    if (getattr(args, "fsdp_plugin_args", None) or {}).get("fsdp_version") == 1:
        raise ValueError(f"FSDP1 flattens the parameters; {_WHAT_WORKS}")
    for unread in ("optim_args", "optim_target_modules"):
        if getattr(args, unread):
            raise ValueError(
                f"{unread} configures the Trainer's own optimizers, and would be ignored; "
                "pass options such as rank=128 to altopt.hf.optimizer, which finds the attention and MLP layers itself"
            )


class _Factory:
    """The Trainer shows the model only to what is not an `Optimizer` subclass, and calls that as `cls()(model)`."""

    def __call__(self, model: nn.Module, *, name: str, args: TrainingArguments, **options: Any) -> Optimizer:
        # Accelerate's launcher can switch FSDP1 on without the arguments knowing.
        if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
            raise ValueError(f"FSDP1 flattens the parameters; {_WHAT_WORKS}")
        recipe = _RECIPES[name]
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
        return recipe.optimizer(list(_split(groups, model, keeps_fp32)), **options)


def _split(groups: Groups, model: nn.Module, keeps_fp32: bool) -> Iterator[dict[str, Any]]:
    """Give what does not decay, and with `keeps_fp32` the embeddings, groups of their own."""
    decaying = set(Trainer.get_decay_parameter_names(None, model))
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)}
    for group in groups:
        parts: dict[tuple[Any, ...], dict[str, Any]] = {}
        for name, param in zip(group["param_names"], group["params"], strict=True):
            # The Trainer knows norms by their names, and misses a vector that is called something else.
            own = {} if name in decaying and param.ndim > 1 else {"weight_decay": 0.0}
            if keeps_fp32 and param in embeddings:
                own["state_bits"] = 32
            part = parts.setdefault(tuple(own), group | own | {"params": [], "param_names": []})
            part["params"].append(param)
            part["param_names"].append(name)
        yield from parts.values()
