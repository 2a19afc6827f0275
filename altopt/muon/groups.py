"""Choosing which of a model's parameters Muon orthogonalises."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from altopt.models.kinds import is_linear
from altopt.models.matrices import chosen_matrices, filled_groups
from altopt.optim.options import misspelt_keys


def muon_param_groups(
    model: nn.Module, target_modules: str | Iterable[str] | None = None, **other_group_keys: Any
) -> list[dict[str, Any]]:
    """Every trainable parameter once: a group for AdamW, then the matrices' group, which gets all these keys.

    The matrices are chosen as `galore_param_groups` chooses them. Their `adjust_lr_fn` is "match_rms_adamw", so that
    AdamW's rate is a fair start. One-dimensional convolutions and GPT-2's `Conv1D` get groups of their own.
    """
    for key, meant in misspelt_keys(other_group_keys, ["target_modules"]).items():
        raise TypeError(f"muon_param_groups has no argument {key!r}; did you mean {meant!r}?")
    options = {"use_muon": True, "adjust_lr_fn": "match_rms_adamw"} | other_group_keys
    transposed, convolutions = options | {"transposed": True}, options | {"convolution": True}
    homes = {}
    for each in chosen_matrices(model, target_modules, "orthogonalise"):
        is_transposed = is_linear(each.owner) and not isinstance(each.owner, nn.Linear)
        is_transposed |= bool(getattr(each.owner, "is_transposed", False))  # Fused experts of transformers say so.
        homes[each.param] = convolutions if each.is_one_matrix_in_3d else transposed if is_transposed else options
    return filled_groups(model, homes, [{"use_muon": False}, options, transposed, convolutions])
