"""Adding mixture-of-experts adapters to a model, and taking them out."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

from altopt._compat import CHECKPOINTED_MODULE, COMPILED_MODULE, names_when_saved
from altopt.lora.experts import OPTIONS, ExpertAdapters
from altopt.models.kinds import has_peft_adapters, is_linear, is_pretrained_model, unwrapped_model
from altopt.models.roles import matrices_of
from altopt.models.targets import Targets, listed, targeted

Model = TypeVar("Model", bound=nn.Module)

CHILD_NAME = "moe_lora"
CONFIG_KEY = "altopt_moe_lora"
FORMAT_VERSION = 1
PEFT_REFUSAL = (
    "experts cannot train in a PEFT model, since its save_pretrained, and so a Trainer, would save none of them; "
    "add or load them after model = model.merge_and_unload()"
)
_ROOT_HOOKS = "_moe_lora_hooks"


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
    options = dict(zip(OPTIONS, (num_experts, rank, top_k, alpha, dropout, riemannian), strict=True))
    if has_peft_adapters(named_layers(model)[""]):
        raise ValueError(PEFT_REFUSAL)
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
    for name, adapters in required_adapters(model).items():
        for hook in adapters.hooks:
            hook.remove()
        thawed.update(adapters.froze)
        delattr(layers[name], CHILD_NAME)
    for hook in (hook for layer in layers.values() for hook in vars(layer).pop(_ROOT_HOOKS, ())):
        hook.remove()
    for name, param in base_parameters(model).items():
        if name in thawed:
            param.requires_grad_()
    if is_pretrained_model(layers[""]):
        vars(layers[""].config).pop(CONFIG_KEY, None)
    return model


def described(adapters: Mapping[str, ExpertAdapters]) -> dict[str, Any]:
    """The options of each layer's adapters, which their weights do not tell."""
    return {"format_version": FORMAT_VERSION, "layers": {name: each.options() for name, each in adapters.items()}}


def is_of_experts(name: str) -> bool:
    return CHILD_NAME in name.split(".")


def base_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {_plain(name): param for name, param in unwrapped_model(model).named_parameters() if not is_of_experts(name)}


def named_layers(model: nn.Module) -> dict[str, nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a model, not a {type(model).__name__}")
    return {_plain(name): module for name, module in unwrapped_model(model).named_modules()}


def _plain(name: str) -> str:
    """The name as it was before `torch.compile` or checkpointing wrapped a part of the model."""
    return ".".join(part for part in name.split(".") if part not in (COMPILED_MODULE, CHECKPOINTED_MODULE))


def required_adapters(model: nn.Module) -> dict[str, ExpertAdapters]:
    """The adapters, by the name of the layer that they adapt."""
    layers = named_layers(model).items()
    if found := {name.rpartition(".")[0]: each for name, each in layers if isinstance(each, ExpertAdapters)}:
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
    root: Any = named_layers(model)[""]
    froze = []
    if not any(isinstance(module, ExpertAdapters) for module in model.modules()):
        froze = [name for name, param in base_parameters(model).items() if param.requires_grad]
        model.requires_grad_(False)
    is_savable = not has_peft_adapters(root)
    for layer, experts in adapters.items():
        layer.add_module(CHILD_NAME, experts.requires_grad_(is_savable))
        experts.hooks = [layer.register_forward_hook(_add_experts, prepend=True, with_kwargs=True)]
        experts.froze = froze
    hooks = vars(root).setdefault(_ROOT_HOOKS, [])
    hooks.append(root.register_forward_pre_hook(functools.partial(_forget_routing, _Routed(adapters.values()))))
    if is_pretrained_model(root):
        hooks.append(root.register_load_state_dict_pre_hook(_take_saved_names))
        # The options go in the config, since a new key in the state dict would keep older checkpoints from loading.
        note = "from_pretrained leaves these experts out; then call altopt.lora.load_moe_lora(model, folder)"
        setattr(root.config, CONFIG_KEY, {"note": note, **described(required_adapters(model))})


def restore_names(root: nn.Module, saved: dict[str, Any], names: list[str]) -> None:
    """Give `saved` the model's `names` where `save_pretrained` wrote those of an older transformers."""
    if is_pretrained_model(root) and any(name not in saved for name in names):
        renamed = names_when_saved(root, names).items()
        saved |= {name: saved.pop(key) for name, key in renamed if key in saved and name not in saved}


def _take_saved_names(root: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """The Trainer resumes without renaming, which would leave the experts of a model such as LLaVA untrained."""
    if not prefix:
        restore_names(root, state, [name for name, _ in root.named_parameters()])


class _Routed(list[ExpertAdapters]):
    """Only the model's hook holds this list, so it dies with the model, and then lets go of the last pass's graph.

    Under activation checkpointing that graph refers to its blocks, in a cycle that no garbage collection can see.
    """

    def __del__(self) -> None:
        _forget_routing(self)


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
    linear = {each.owner: each for each in matrices_of(layers[""]) if is_linear(each.owner)}
    weights = {f"{name}.weight".lstrip("."): layer for name, layer in layers.items() if layer in linear}
    named = [linear[layer]._replace(name=name) for name, layer in weights.items()]
    return {each.names[0]: each.owner for each in targeted(named, target_modules, "adapt", lambda found, _: found)}
