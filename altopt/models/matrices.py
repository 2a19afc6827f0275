"""Choosing among a model's matrices, sorting parameters into groups, and reading a tensor as matrices."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from altopt.models.roles import BODY_ROLES, TOKEN_ROLES, Matrix, Role, matrices_of
from altopt.models.targets import Targets, targeted


def read_as_matrices(shape: Sequence[int], convolution: bool) -> tuple[tuple[int, ...], int, int]:
    """The number of experts or nothing, the height and the width. A convolution is (outputs, everything else)."""
    if len(shape) == 3 and not convolution:
        return (shape[0],), shape[1], shape[2]
    return (), shape[0], math.prod(shape[1:])


def chosen_matrices(model: nn.Module, target_modules: Targets | None, purpose: str) -> list[Matrix]:
    """The trainable targets, by default those of attention and the MLPs. `purpose` is a verb for the errors."""
    matrices = matrices_of(model)

    def trainable(matched: list[Matrix], target: str) -> list[Matrix]:
        if kept := [each for each in matched if each.param.requires_grad and not _is_quantized(each)]:
            return kept
        raise ValueError(f"cannot {purpose} {target!r}, such as {matched[0].name}: {_why_frozen(matched, matrices)}")

    return targeted(matrices, "all-linear" if target_modules is None else target_modules, purpose, trainable)


def filled_groups(
    model: nn.Module, homes: Mapping[nn.Parameter, dict[str, Any]], groups: Sequence[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Put each trainable parameter in its home, or else in the first group. Returns the groups that got any."""
    for name, param in model.named_parameters():
        if param.requires_grad:
            group = homes.get(param, groups[0])
            group.setdefault("params", []).append(param)
            group.setdefault("param_names", []).append(name)
    return [group for group in groups if "params" in group]


def embedding_weights(model: nn.Module) -> set[nn.Parameter]:
    """The weights of its embeddings, and of each head that has a row for each token."""
    return {each.param for each in matrices_of(model) if each.role in TOKEN_ROLES}


def trains_tables_beside_adapters(model: nn.Module) -> bool:
    """Whether adapters train in the body's place, and an embedding or a token head trains whole."""
    roles = {each.role for each in matrices_of(model) if each.param.requires_grad}
    return Role.ADAPTER in roles and roles.isdisjoint(BODY_ROLES) and not roles.isdisjoint(TOKEN_ROLES)


def check_not_quantized(matrices: list[Matrix]) -> None:
    if quantized := list(filter(_is_quantized, matrices)):
        raise ValueError(f"cannot make {quantized[0].name} narrow: {_why_frozen(quantized, matrices)}")


def _is_quantized(matrix: Matrix) -> bool:
    """bitsandbytes' classes are known by name, since it need not be installed. Its codes may be stored as floats."""
    holds_integers = not (matrix.param.dtype.is_floating_point or matrix.param.dtype.is_complex)
    return holds_integers or type(matrix.param).__name__ in ("Params4bit", "Int8Params")


def _why_frozen(matched: list[Matrix], matrices: list[Matrix]) -> str:
    with_lora = "method='scaled_adamw', or altopt.ScaledAdamW(altopt.lora_param_groups(model))"
    if any(map(_is_quantized, matched)):
        return (
            "those weights are quantized, as in a 4-bit or 8-bit bitsandbytes model, and cannot be trained. Load the "
            "model without its quantization_config, and write altopt.prepare(model, lr, weight_bits=4) to train every "
            f"weight in as little memory; or add LoRA adapters, and train those with {with_lora}"
        )
    if any(each.role is Role.ADAPTER and each.param.requires_grad for each in matrices):
        return (
            f"those weights are frozen, and adapters train in their place. Train the adapters with {with_lora}; or, "
            "to train the weights, pass peft_model.merge_and_unload().requires_grad_()"
        )
    return "those weights are frozen. Call requires_grad_() on them, or name others in target_modules"
