"""Adding mixture-of-experts adapters to a model, and watching how they are used."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from altopt._compat import CHECKPOINTED_MODULE, COMPILED_MODULE
from altopt._models import is_linear, target_pattern, unwrapped_model
from altopt._warnings import warn
from altopt.lora.experts import ExpertAdapters

Model = TypeVar("Model", bound=nn.Module)

CHILD_NAME = "moe_lora"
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

    `target_modules` is as in PEFT: names or their endings, a regular expression for a whole name, or "all-linear".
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


def load_balancing_loss(model: nn.Module, attention_mask: Tensor | None = None) -> Tensor:
    """The Switch Transformer's loss for the last forward pass, averaged over layers: 1 when experts share evenly.

    Add a small multiple, such as 0.01, to the task's loss. `attention_mask` leaves padding out.
    """
    losses = []
    for name, adapters in required_adapters(model).items():
        if adapters.routing is None:
            continue
        logits, chosen = adapters.routing
        if torch.is_grad_enabled() and adapters.training and adapters.gate.requires_grad and not logits.requires_grad:
            raise RuntimeError(
                f"the last forward pass of {name!r} recorded no gradients, so the loss could not train its gate; "
                "with activation checkpointing, pass use_reentrant=False"
            )
        counts = logits.new_ones(len(logits)) if attention_mask is None else attention_mask.flatten().to(logits)
        if len(counts) != len(logits):
            raise ValueError(f"attention_mask has {len(counts)} tokens, but {name!r} saw {len(logits)}")
        counts = (counts / counts.sum().clamp(min=1)).unsqueeze(1)
        shares = (torch.zeros_like(logits).scatter(1, chosen, 1 / adapters.top_k) * counts).sum(0)
        losses.append(adapters.num_experts * (shares * (logits.softmax(1) * counts).sum(0)).sum())
    if not losses:
        raise RuntimeError("the load-balancing loss is that of the last forward pass, and there has been none")
    return torch.stack([loss.to(losses[0].device) for loss in losses]).mean()


def expert_usage(model: nn.Module, *, reset: bool = False) -> dict[str, Tensor]:
    """For each adapted layer, how many tokens have chosen each expert since the last reset."""
    layers = required_adapters(model)
    counts = {name: adapters.usage.clone() for name, adapters in layers.items()}
    if reset:
        for adapters in layers.values():
            adapters.usage = torch.zeros_like(adapters.usage)
    return counts


def named_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The modules by name, as they were before DDP, `torch.compile` or checkpointing wrapped them."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a model, not a {type(model).__name__}")
    return {
        ".".join(part for part in name.split(".") if part not in _WRAPPER_NAMES): module
        for name, module in unwrapped_model(model).named_modules()
    }


def required_adapters(model: nn.Module) -> dict[str, ExpertAdapters]:
    children = {name: getattr(layer, CHILD_NAME, None) for name, layer in named_layers(model).items()}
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
    if not any(isinstance(module, ExpertAdapters) for module in model.modules()):
        model.requires_grad_(False)
    named_layers(model)[""].register_forward_pre_hook(functools.partial(_forget_routing, list(adapters.values())))
    for layer, experts in adapters.items():
        layer.add_module(CHILD_NAME, experts)
        layer.register_forward_hook(_add_experts, prepend=True, with_kwargs=True)


def _forget_routing(adapters: list[ExpertAdapters], *_: Any) -> None:
    """A layer that this pass skips must not bring an earlier pass's graph into the load-balancing loss."""
    for experts in adapters:
        experts.routing = None


def _add_experts(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> Tensor:
    x = args[0] if args else next(iter(kwargs.values()))
    return (output + getattr(layer, CHILD_NAME)(x)).to(output.dtype)


def _targets(model: Any, target_modules: str | Iterable[str]) -> dict[str, nn.Module]:
    layers = named_layers(model)
    if target_modules == "all-linear":
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
        heads = {head, layers.get("lm_head"), layers.get("classifier"), layers.get("score")}
        matches = {"all-linear": [name for name, layer in layers.items() if is_linear(layer) and layer not in heads]}
    else:
        targets = [target_modules] if isinstance(target_modules, str) else target_modules
        matches = {target: _matching(layers, target) for target in targets}
    if not any(matches.values()):
        shown = ", ".join([name for name, layer in layers.items() if is_linear(layer)][:6]) or "none"
        raise ValueError(f"target_modules={target_modules!r} matches no layer. The first linear layers: {shown}")
    if idle := [target for target, names in matches.items() if not names]:
        warn(f"target_modules {idle} match no layer")
    return {name: layer for name, layer in layers.items() if any(name in names for names in matches.values())}


def _matching(layers: Mapping[str, nn.Module], target: str) -> list[str]:
    """A pattern may be loose, so it takes only linear layers; a name must be one."""
    pattern = target_pattern(target)
    return [
        name
        for name, layer in layers.items()
        if f".{name}".endswith(f".{target}") or (is_linear(layer) and pattern.fullmatch(name))
    ]
