"""Parameter groups for a model with LoRA adapters."""

from typing import Any

from torch import Tensor, nn

from altopt.lora.experts import ExpertAdapters
from altopt.lora.moe import PEFT_REFUSAL, is_of_experts
from altopt.lora.pairing import PACKED_NAME, factor_name
from altopt.models.kinds import has_peft_adapters
from altopt.optim.options import check_number


def lora_param_groups(model: nn.Module, *, b_lr_ratio: float = 1.0) -> list[dict[str, Any]]:
    """A group with the adapters' factors, and one with every other trainable parameter, if there is any.

    A frozen factor is included if its partner trains, since it preconditions that partner. With `b_lr_ratio`, the
    B factors get a group of their own that steps at that multiple of the learning rate.

        optimizer = altopt.ScaledAdamW(altopt.lora_param_groups(peft_model), lr=1e-3)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"lora_param_groups takes a model, not a {type(model).__name__}")
    check_number("b_lr_ratio", b_lr_ratio)
    named = dict(model.named_parameters())
    factors: dict[str, Tensor] = {}
    faster: dict[str, Tensor] = {}
    others: dict[str, Tensor] = {}
    for name, param in named.items():
        letter, partner = factor_name(name) or ("", "")
        if partner in named and (param.requires_grad or named[partner].requires_grad):
            (faster if letter == "B" and b_lr_ratio != 1 else factors)[name] = param
        elif param.requires_grad and letter:
            raise ValueError(f"{name!r} has no partner {partner!r}: that factor is missing, or shared between layers")
        elif param.requires_grad:
            others[name] = param
    if any(map(is_of_experts, factors or named)) and has_peft_adapters(model):
        raise ValueError(PEFT_REFUSAL)
    if not factors:
        raise ValueError(
            "the model has no trainable LoRA adapters (parameters named lora_A and lora_B): add some with "
            "peft.get_peft_model or altopt.add_moe_lora, or load them with is_trainable=True"
        )
    experts = _experts_by_factor(model)
    packed = {name: experts[param] for name, param in factors.items() if experts.get(param, 1) > 1}
    packing: dict[str, Any] = {"packed": packed} if packed or any(map(PACKED_NAME.search, named)) else {}
    contents = [(factors, packing), (faster, {"lr_ratio": b_lr_ratio}), (others, {})]
    return [{"params": list(each.values()), "param_names": list(each), **keys} for each, keys in contents if each]


def _experts_by_factor(model: nn.Module) -> dict[Tensor, int]:
    """How many independent pairs each A holds, which its name and shape don't tell."""
    experts: dict[Tensor, int] = {}
    for module in model.modules():
        if isinstance(module, ExpertAdapters):
            experts[module.lora_A] = module.num_experts
            continue
        a_layers, b_layers = getattr(module, "lora_A", None), getattr(module, "lora_B", None)
        if isinstance(a_layers, nn.ModuleDict) and isinstance(b_layers, nn.ModuleDict):
            packs = hasattr(module, "parameter_name")  # PEFT's wrapper of a stack of experts.
            for adapter, layer in a_layers.items():
                count = getattr(module, "num_experts", 1) if packs else getattr(b_layers[adapter], "groups", 1)
                experts.update(dict.fromkeys(layer.parameters(), count))
    return experts
