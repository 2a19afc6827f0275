"""Which of a model's parameters are the matrices of its body, and how a tensor is read as matrices."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from altopt._compat import Convolution
from altopt.models.kinds import is_linear, output_embeddings
from altopt.models.targets import targeted

_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_HEAD_NAMES = {"lm_head", "head", "heads", "classifier", "pre_classifier", "score", "cls", "qa_outputs", "pooler"}
_TOP_LEVEL_HEAD_NAMES = {"fc", "out", "output"}


class Matrix(NamedTuple):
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

    @property
    def names(self) -> tuple[str, str]:
        return ".".join(self.path), self.name

    @property
    def is_product(self) -> bool:
        return self.is_linear or isinstance(self.owner, Convolution)

    @property
    def is_flat_convolution(self) -> bool:
        """Whether it is a one-dimensional one, whose shape is that of a stack of experts."""
        return self.param.ndim == 3 and isinstance(self.owner, Convolution)


def read_as_matrices(shape: Sequence[int], convolution: bool) -> tuple[tuple[int, ...], int, int]:
    """The number of experts or nothing, the height and the width. A convolution is (outputs, everything else)."""
    if len(shape) == 3 and not convolution:
        return (shape[0],), shape[1], shape[2]
    return (), shape[0], math.prod(shape[1:])


def chosen_matrices(model: nn.Module, target_modules: str | Iterable[str] | None, purpose: str) -> list[Matrix]:
    """By default those of attention and the MLPs. `purpose` is a verb for the error if there are none."""
    matrices = [
        Matrix(f"{path}.{name}" if path else name, module, param)
        for path, module in model.named_modules(remove_duplicate=False)
        for name, param in module.named_parameters(recurse=False)
        if param.requires_grad and param.ndim > 1
    ]
    by_default = target_modules is None
    chosen = targeted(
        matrices, "all-linear" if target_modules is None else target_modules, lambda: _body(model, matrices)
    )
    if not chosen:
        wanted = "is an attention or MLP matrix" if by_default else f"matches target_modules={target_modules!r}"
        found = ", ".join(matrix.name for matrix in matrices[:6]) or "none"
        raise ValueError(f"nothing to {purpose}: no trainable weight {wanted}. The model's first matrices: {found}")
    return chosen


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
    """Those of its embeddings, and of a head that has a row for each token."""
    tables: list[Any] = [module for module in model.modules() if isinstance(module, _EMBEDDINGS)]
    heads = [output_embeddings(model), *(each for path, each in model.named_modules() if path.endswith("lm_head"))]
    return {module.weight for module in tables + [head for head in heads if isinstance(head, nn.Linear)]}


def _body(model: nn.Module, matrices: list[Matrix]) -> Iterator[Matrix]:
    """The linear maps, without the head, routers and whatever is tied to an embedding."""
    linear = [matrix for matrix in matrices if matrix.is_linear]
    spared = {matrix.param for matrix in matrices if isinstance(matrix.owner, _EMBEDDINGS)}
    head = output_embeddings(model)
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
