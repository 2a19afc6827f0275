"""Choosing which of a model's parameters to project."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import nn

from altopt._compat import Convolution
from altopt._models import is_linear, target_pattern
from altopt._warnings import warn
from altopt.galore.geometry import GROUP_DEFAULTS, check_projection_options
from altopt.optim.options import check_choice, misspelt_keys

EMBEDDING_CHOICES = ("fp32", "8bit", "project")
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_HEAD_NAMES = {"lm_head", "head", "heads", "classifier", "pre_classifier", "score", "cls", "qa_outputs", "pooler"}
_TOP_LEVEL_HEAD_NAMES = {"fc", "out", "output"}


class _Matrix(NamedTuple):
    """A trainable tensor of two or more dimensions, under one of its names."""

    name: str
    owner: nn.Module
    param: nn.Parameter

    @property
    def path(self) -> list[str]:
        return self.name.split(".")[:-1]

    @property
    def is_linear(self) -> bool:
        if self.param.ndim == 3:
            is_expert = "expert" in f"{self.name} {type(self.owner).__name__}".lower()
            return is_expert and not isinstance(self.owner, Convolution)
        return is_linear(self.owner) or isinstance(self.owner, nn.MultiheadAttention)


def galore_param_groups(
    model: nn.Module,
    rank: int = 128,
    update_proj_gap: int = 200,
    scale: float = 0.25,
    proj_type: str = "std",
    target_modules: str | Iterable[str] | None = None,
    *,
    embeddings: str | None = None,
    **other_group_keys: Any,
) -> list[dict[str, Any]]:
    """Every trainable parameter once: a plain group, then the projected one, which gets all these keys.

    By default the attention and MLP matrices are projected, fused experts included, and embeddings, the output head,
    routers, norms and biases are not. `target_modules` chooses others as in PEFT: a regular expression for a whole
    module name, a list of names or their endings, or "all-linear". Naming a block, such as "mlp", takes its matrices.
    One-dimensional convolutions, whose shape is that of a stack of experts, get a projected group of their own.

    `embeddings` gives the embeddings and a language model's head a group of their own, which comes last: with "fp32"
    or "8bit" moments, or, with "project", projected on their width. By default they are in the plain group.
    """
    options = {"rank": rank, "update_proj_gap": update_proj_gap, "scale": scale, "proj_type": proj_type}
    for key, meant in misspelt_keys(other_group_keys, ["target_modules", "embeddings"]).items():
        raise TypeError(f"galore_param_groups has no argument {key!r}; did you mean {meant!r}?")
    options |= other_group_keys
    check_projection_options(GROUP_DEFAULTS | options)
    if embeddings is not None:
        check_choice("embeddings", embeddings, EMBEDDING_CHOICES)
    matrices = [
        _Matrix(f"{path}.{name}" if path else name, module, param)
        for path, module in model.named_modules(remove_duplicate=False)
        for name, param in module.named_parameters(recurse=False)
        if param.requires_grad and param.ndim > 1
    ]
    by_default = target_modules is None or target_modules == "all-linear"
    chosen = list(_body(model, matrices)) if by_default else _targeted(matrices, target_modules or ())
    if not chosen:
        wanted = "is an attention or MLP matrix" if by_default else f"matches target_modules={target_modules!r}"
        found = ", ".join(matrix.name for matrix in matrices[:6]) or "none"
        raise ValueError(f"nothing to project: no trainable weight {wanted}. The model's first matrices: {found}")

    plain: dict[str, Any] = {}
    projected, convolutions = dict(options), options | {"convolution": True}
    homes = {
        each.param: convolutions if each.param.ndim == 3 and isinstance(each.owner, Convolution) else projected
        for each in chosen
    }
    tables: dict[str, Any] = (
        options | {"proj_type": "right"}
        if embeddings == "project"
        else {"state_bits": 8 if embeddings == "8bit" else 32}
    )
    for param in embedding_weights(model) if embeddings else ():
        if param not in homes and (embeddings != "project" or min(param.shape) > rank):
            homes[param] = tables
    for name, param in model.named_parameters():
        if param.requires_grad:
            group: dict[str, Any] = homes.get(param, plain)
            group.setdefault("params", []).append(param)
            group.setdefault("param_names", []).append(name)
    return [group for group in (plain, projected, convolutions, tables) if "params" in group]


def embedding_weights(model: nn.Module) -> set[nn.Parameter]:
    """Those of its embeddings, and of a head that has a row for each token."""
    tables: list[Any] = [module for module in model.modules() if isinstance(module, _EMBEDDINGS)]
    heads = [_output_embeddings(model), *(each for path, each in model.named_modules() if path.endswith("lm_head"))]
    return {module.weight for module in tables + [head for head in heads if isinstance(head, nn.Linear)]}


def _output_embeddings(model: Any) -> nn.Module | None:
    return model.get_output_embeddings() if callable(getattr(model, "get_output_embeddings", None)) else None


def _body(model: nn.Module, matrices: list[_Matrix]) -> Iterator[_Matrix]:
    """The linear maps, without the head, routers and whatever is tied to an embedding."""
    linear = [matrix for matrix in matrices if matrix.is_linear]
    spared = {matrix.param for matrix in matrices if isinstance(matrix.owner, _EMBEDDINGS)}
    head = _output_embeddings(model)
    if head is None and isinstance(model, nn.Sequential) and len(linear) > 1 and len(linear[-1].path) == 1:
        head = linear[-1].owner
    spared.update(head.parameters() if head is not None else ())
    for matrix in linear:
        path = matrix.path
        in_block = any(part.isdigit() for part in path[:-1]) and path[0] not in _HEAD_NAMES
        is_head = not in_block and (not _HEAD_NAMES.isdisjoint(path) or ".".join(path) in _TOP_LEVEL_HEAD_NAMES)
        is_router = path[-1:] in (["gate"], ["router"]) and hasattr(model.get_submodule(".".join(path[:-1])), "experts")
        if not (is_head or is_router or matrix.param in spared):
            yield matrix


def _targeted(matrices: list[_Matrix], targets: str | Iterable[str]) -> list[_Matrix]:
    found = {target: _matching(matrices, target) for target in ([targets] if isinstance(targets, str) else targets)}
    if any(found.values()) and (idle := [target for target, matched in found.items() if not matched]):
        warn(f"target_modules {idle} match no trainable matrix")
    return [matrix for matched in found.values() for matrix in matched]


def _matching(matrices: list[_Matrix], target: str) -> list[_Matrix]:
    """Failing a whole name, its last word will do: GaLore's scripts say "attn" for Llama's "self_attn"."""
    return _named(matrices, target, ".") or _named(matrices, target, "_")


def _named(matrices: list[_Matrix], target: str, separator: str) -> list[_Matrix]:
    pattern = target_pattern(target)

    def names(name: str) -> bool:
        return name == target or name.endswith(separator + target) or bool(pattern.fullmatch(name))

    def is_target(matrix: _Matrix) -> bool:
        path = matrix.path
        if names(".".join(path)) or names(matrix.name):
            return True
        is_inside = any(names(".".join(path[:depth])) for depth in range(1, len(path)))
        return is_inside and (matrix.is_linear or isinstance(matrix.owner, Convolution))

    return [matrix for matrix in matrices if is_target(matrix)]
