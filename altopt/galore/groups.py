"""Choosing which of a model's parameters to project."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from altopt.low_rank.geometry import GROUP_DEFAULTS, check_projection_options
from altopt.models.matrices import chosen_matrices, embedding_weights, filled_groups, trains_tables_beside_adapters
from altopt.optim.options import check_choice, misspelt_keys

EMBEDDING_CHOICES = ("fp32", "8bit", "project")


def galore_param_groups(
    model: nn.Module,
    rank: int = 128,
    update_proj_gap: int | str = 200,
    scale: float | str = 0.25,
    proj_type: str = "std",
    target_modules: str | Iterable[str] | None = None,
    *,
    embeddings: str | None = None,
    **other_group_keys: Any,
) -> list[dict[str, Any]]:
    """Every trainable parameter once: a plain group, then the projected one, which gets all these keys.

    By default the attention and MLP matrices are projected, fused experts included, and embeddings, the output head,
    routers, adapters, norms and biases are not. `target_modules` chooses others: a list of names or words of them, a
    pattern for a whole module name, or "all-linear". Naming a block, such as "mlp", takes its matrices.
    One-dimensional convolutions and XLNet's attention, which only look like stacks of experts, get their own group.

    `embeddings` gives the embeddings and a language model's head a group of their own, which comes last: with "fp32"
    or "8bit" moments, or, with "project", projected on their width. By default they are in the plain group. With it, a
    PEFT model that trains them through `modules_to_save` needs no other matrix to project.
    """
    options = {"rank": rank, "update_proj_gap": update_proj_gap, "scale": scale, "proj_type": proj_type}
    for key, meant in misspelt_keys(other_group_keys, ["target_modules", "embeddings"]).items():
        raise TypeError(f"galore_param_groups has no argument {key!r}; did you mean {meant!r}?")
    options |= other_group_keys
    check_projection_options(GROUP_DEFAULTS | options)
    if embeddings is not None:
        check_choice("embeddings", embeddings, EMBEDDING_CHOICES)
    is_for_tables = embeddings and target_modules is None and trains_tables_beside_adapters(model)
    chosen = [] if is_for_tables else chosen_matrices(model, target_modules, "project")
    projected, convolutions = dict(options), options | {"convolution": True}
    homes = {each.param: convolutions if each.is_one_matrix_in_3d else projected for each in chosen}
    tables: dict[str, Any] = (
        options | {"proj_type": "right"}
        if embeddings == "project"
        else {"state_bits": 8 if embeddings == "8bit" else 32}
    )
    for param in embedding_weights(model) if embeddings else ():
        if param not in homes and (embeddings != "project" or min(param.shape) > rank):
            homes[param] = tables
    return filled_groups(model, homes, [{}, projected, convolutions, tables])
