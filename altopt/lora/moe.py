"""Adding mixture-of-experts adapters to a model, and taking them out."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

from altopt._compat import CHECKPOINTED_MODULE, COMPILED_MODULE
from altopt._warnings import warn
from altopt.lora.experts import ExpertAdapters
from altopt.lora.model_folder import note_in_config
from altopt.models.kinds import is_linear, unwrapped_model
from altopt.models.roles import matrices_of
from altopt.models.targets import Targets, listed, targeted

Model = TypeVar("Model", bound=nn.Module)

CHILD_NAME = "moe_lora"
FORMAT_VERSION = 1
_WRAPPER_NAMES = (COMPILED_MODULE, CHECKPOINTED_MODULE)


def add_moe_lora(
    model: Model,
    target_modules: str | Iterable[str],
    num_experts: int = 8,
    rank: int = 4,
    top_k: int = 2,
    alpha: float = 8,
    dropout: float = 0.0,
    riemannian: bool = True,
) -> Model:
    """Freeze `model`, add gated LoRA experts to its target layers, and return it (Sun et al., 2025, arXiv 2502.15828).

    `target_modules` is as for `galore_param_groups`: names or words of them, a regular expression, or "all-linear".
    A target is an `nn.Linear`, GPT-2's `Conv1D` or a bitsandbytes layer. It keeps its class and its weights' names,
    and gains the fp32 child `moe_lora`. With `riemannian`, an expert's gradient is weighted by the square root of its
    gate in place of the gate; the output is the same.

        altopt.add_moe_lora(model, ["q_proj", "v_proj"], num_experts=20, rank=4, top_k=10)
        optimizer = altopt.ScaledAdamW(altopt.lora_param_groups(model))
    """
    options = {"num_experts": num_experts, "rank": rank, "top_k": top_k, "alpha": alpha, "dropout": dropout}
    options["riemannian"] = riemannian
    layers = _targets(model, target_modules)
    for name, layer in layers.items():
        check_target(name, layer)
        if hasattr(layer, CHILD_NAME):
            raise ValueError(f"{name!r} has expert adapters already")
    attach(model, {layer: new_adapters(layer, options) for layer in layers.values()})
    return model


def remove_moe_lora(model: Model) -> Model:
    """Take all experts out, and return the model. What they froze trains again."""
    layers, thawed = named_layers(model), set[str]()
    for name, adapters in adapters_among(layers).items():
        for hook in adapters.hooks:
            hook.remove()
        thawed.update(adapters.froze)
        delattr(layers[name], CHILD_NAME)
    for name, param in base_parameters(model).items():
        if name in thawed:
            param.requires_grad_()
    note_in_config(layers[""], described({}))
    return model


def described(adapters: Mapping[str, ExpertAdapters]) -> dict[str, Any]:
    """All that their weights do not tell."""
    return {"format_version": FORMAT_VERSION, "layers": {name: each.options() for name, each in adapters.items()}}


def base_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """All but the adapters', each under its first name."""
    names: dict[nn.Parameter, str] = {}
    for prefix, layer in named_layers(model).items():
        for name, param in () if isinstance(layer, ExpertAdapters) else layer.named_parameters(prefix, recurse=False):
            names.setdefault(param, name)
    return {name: param for param, name in names.items()}


def named_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The modules by name, as they were before DDP, `torch.compile` or checkpointing wrapped them."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a model, not a {type(model).__name__}")
    return {
        ".".join(part for part in name.split(".") if part not in _WRAPPER_NAMES): module
        for name, module in unwrapped_model(model).named_modules()
    }


def required_adapters(model: nn.Module) -> dict[str, ExpertAdapters]:
    return adapters_among(named_layers(model))


def adapters_among(layers: Mapping[str, nn.Module]) -> dict[str, ExpertAdapters]:
    children = {name: getattr(layer, CHILD_NAME, None) for name, layer in layers.items()}
    if found := {name: child for name, child in children.items() if isinstance(child, ExpertAdapters)}:
        return found
    raise ValueError("the model has no expert adapters; add them with altopt.add_moe_lora")


def check_target(name: str, layer: nn.Module) -> None:
    if isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear):
        raise ValueError(f"{name!r} cannot be adapted: nn.MultiheadAttention reads its weight and never calls it")
    if not is_linear(layer):
        raise TypeError(f"{name!r} is a {type(layer).__name__}; experts adapt nn.Linear, Conv1D and 4-bit layers")


def new_adapters(layer: Any, options: Mapping[str, Any]) -> ExpertAdapters:
    sizes = (layer.in_features, layer.out_features) if isinstance(layer, nn.Linear) else layer.weight.shape
    return ExpertAdapters(sizes[0], sizes[1], **options, device=layer.weight.device).train(layer.training)


def attach(model: nn.Module, adapters: Mapping[nn.Module, ExpertAdapters]) -> None:
    root, froze = named_layers(model)[""], []
    if hasattr(root, "get_base_model"):
        warn("a PEFT model's save_pretrained, and so a Trainer, saves no experts; save them with save_moe_lora")
    if not any(isinstance(module, ExpertAdapters) for module in model.modules()):
        froze = [name for name, param in base_parameters(model).items() if param.requires_grad]
        model.requires_grad_(False)
    on_root = root.register_forward_pre_hook(functools.partial(_forget_routing, list(adapters.values())))
    for layer, experts in adapters.items():
        layer.add_module(CHILD_NAME, experts)
        experts.hooks = [on_root, layer.register_forward_hook(_add_experts, prepend=True, with_kwargs=True)]
        experts.froze = froze
    note_in_config(root, described(required_adapters(model)))


def _forget_routing(adapters: list[ExpertAdapters], *_: Any) -> None:
    """A layer that this pass skips must not bring an earlier pass's graph into the load-balancing loss."""
    for experts in adapters:
        experts.routing = None


def _add_experts(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> Tensor:
    x = args[0] if args else next(iter(kwargs.values()))
    return (output + getattr(layer, CHILD_NAME)(x)).to(output.dtype)


def _targets(model: nn.Module, target_modules: Targets) -> dict[str, nn.Module]:
    layers = named_layers(model)
    target_modules = target_modules if isinstance(target_modules, str) else list(target_modules)
    endings = tuple(f".{target}" for target in listed(target_modules))
    for name, layer in layers.items():  # A pattern may be loose, but a layer that is named must be linear.
        if f".{name}".endswith(endings) and next(layer.children(), None) is None:
            check_target(name, layer)
    names = {layer: name for name, layer in layers.items()}
    # A layer that is used in several places is adapted once, under its first name.
    linear = {each.owner: each for each in reversed(matrices_of(layers[""])) if is_linear(each.owner)}
    named = [
        linear[layer]._replace(name=f"{name}.weight".lstrip(".")) for layer, name in names.items() if layer in linear
    ]
    return {names[each.owner]: each.owner for each in targeted(named, target_modules, "adapt", lambda found, _: found)}
