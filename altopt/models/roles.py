"""What each of a model's matrices is for."""

import enum
import re
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from altopt._compat import Convolution
from altopt.models.kinds import is_linear, output_embeddings, own_path, unwrapped_model

# A hidden layer of a head has the shape of any other, so these conventions are all that tells it from the body.
_HEAD_NAMES = {"lm_head", "head", "heads", "classifier", "pre_classifier", "score", "cls", "qa_outputs", "pooler"}
_TOP_LEVEL_HEAD_NAMES = {"fc", "out", "output"}
_OUTPUT_LAYER_NAME = re.compile(r".*_(head|classifier)|logits_.*")
_FACTOR_NAME = re.compile(r"lora_(embedding_)?[AB]|moe_lora")


class Role(enum.Enum):
    BODY = "a linear map of attention, of an MLP, or between two parts of the model"
    EXPERTS = "the matrices of several experts, in one tensor"
    ROUTER = "a part of the gate that weights experts"
    TABLE = "an embedding"
    TOKEN_HEAD = "an output layer with a row for each token"
    HEAD = "any other layer of a task's head"
    ADAPTER = "a factor, or another weight of an adapter"
    OTHER = "a convolution, or a tensor that is no linear map, such as a bias for each attention head"


BODY_ROLES, TOKEN_ROLES = (Role.BODY, Role.EXPERTS), (Role.TABLE, Role.TOKEN_HEAD)
_LINEAR_MAPS = (*BODY_ROLES, Role.TOKEN_HEAD, Role.HEAD)


class Matrix(NamedTuple):
    """A parameter of two or more dimensions, under one of its names."""

    name: str
    owner: nn.Module
    param: nn.Parameter
    role: Role
    inside: str | None = None
    """The name of the router or the adapter that it is a part of."""

    @property
    def names(self) -> tuple[str, ...]:
        """Its module's name, and then the others by which a target may mean it."""
        return self.name.rpartition(".")[0], self.name, *filter(None, [self.inside])

    @property
    def is_product(self) -> bool:
        """Whether a target takes it with the block that it is in. A table, router or adapter must be named itself."""
        return self.role in _LINEAR_MAPS or (self.inside is None and isinstance(self.owner, Convolution))

    @property
    def is_one_matrix_in_3d(self) -> bool:
        """Whether it only has the shape of a stack of experts, as a one-dimensional convolution does."""
        return self.param.ndim == 3 and (isinstance(self.owner, Convolution) or _is_split_by_head(self))


def matrices_of(model: nn.Module) -> list[Matrix]:
    """All its matrices, frozen or not, in order. A tied one is listed under each name, with that place's role."""
    modules = dict(model.named_modules(remove_duplicate=False))
    found = [
        Matrix(f"{path}.{name}".lstrip("."), module, param, Role.OTHER)
        for path, module in modules.items()
        for name, param in module.named_parameters(recurse=False)
        if param.ndim > 1
    ]
    parts = dict(_routers(modules, list(filter(_is_stack, found)))) | dict(_adapters(modules))
    found = [_placed(each, parts) for each in found]
    heads = dict(_heads(model, [each for each in found if each.role is Role.BODY]))
    return [each._replace(role=heads.get(each.name, each.role)) for each in found]


def body_of(matrices: list[Matrix]) -> list[Matrix]:
    """What "all-linear" means: the body's maps and experts, without any that is tied to a table or a token head."""
    tied = {each.param for each in matrices if each.role in TOKEN_ROLES}
    return [each for each in matrices if each.role in BODY_ROLES and each.param not in tied]


def _placed(matrix: Matrix, parts: dict[str, Role]) -> Matrix:
    """Give it the role that its module, or one above that, implies. Heads still count as the body here."""
    above = [matrix.name[: dot.start()] for dot in re.finditer(r"\.|$", matrix.name)]
    if inside := next((name for name in reversed(above) if name in parts), None):
        return matrix._replace(role=parts[inside], inside=inside)
    owner, is_weight = matrix.owner, matrix.name.rpartition(".")[2] == "weight"
    if is_weight and hasattr(owner, "padding_idx"):
        return matrix._replace(role=Role.TABLE)
    is_layer = matrix.param.ndim == 2 and (is_linear(owner) or isinstance(owner, nn.MultiheadAttention))
    sizes = getattr(owner, "out_features", None), getattr(owner, "in_features", None)
    is_map = is_layer or (is_weight and matrix.param.shape == sizes) or _is_split_by_head(matrix)
    return matrix._replace(role=Role.EXPERTS if _is_stack(matrix) else Role.BODY if is_map else Role.OTHER)


def _is_stack(matrix: Matrix) -> bool:
    """Whether it is (experts, height, width), or (experts × height, width) in a module of nothing else, as in DBRX."""
    kind = type(matrix.owner).__name__
    if matrix.param.ndim == 3:
        return "expert" in f"{matrix.name} {kind}".lower() and not isinstance(matrix.owner, Convolution)
    shapes = [each.shape for each in matrix.owner.parameters()] if "Expert" in kind else []
    return len(shapes) > 1 and set(shapes) == {matrix.param.shape}


def _is_split_by_head(matrix: Matrix) -> bool:
    """Whether it is a projection of attention that is stored as (width, heads, a head's width), as in XLNet."""
    shape = matrix.param.shape
    return "Attention" in type(matrix.owner).__name__ and len(shape) == 3 and shape[0] == shape[1] * shape[2]


def _adapters(modules: dict[str, nn.Module]) -> Iterator[tuple[str, Role]]:
    """Each layer of PEFT lists the attributes that hold its adapters. Its `modules_to_save` are whole layers."""
    for path, module in modules.items():
        listed = set(getattr(type(module), "adapter_layer_names", ())) - {"modules_to_save"}
        for name, _ in (*module.named_children(), *module.named_parameters(recurse=False)):
            if name in listed or _FACTOR_NAME.fullmatch(name):
                yield f"{path}.{name}".lstrip("."), Role.ADAPTER


def _routers(modules: dict[str, nn.Module], stacks: list[Matrix]) -> Iterator[tuple[str, Role]]:
    """Beside experts, a router is the gate, or else the layer with an output for each. A shared expert's has one."""
    stacked = {each.owner: len(each.param) for each in stacks}
    for path, module in modules.items():
        children = dict(module.named_children())
        outputs = {name: child.out_features for name, child in children.items() if isinstance(child, nn.Linear)}
        routers = {name for name in outputs if "router" in name.split("_")}
        counts = {stacked[each] for each in (module, *children.values()) if each in stacked}
        if counts or "experts" in children:
            gates = {name for name in ("gate", "router") if hasattr(module, name)}
            counts = set() if gates else counts or {len(list(children["experts"].children()))}
            routers |= gates | {name for name, count in outputs.items() if count in {1, *counts}}
        yield from ((f"{path}.{name}".lstrip("."), Role.ROUTER) for name in routers)


def _heads(model: nn.Module, maps: list[Matrix]) -> Iterator[tuple[str, Role]]:
    """A head is a map that the model calls its output, or that lies outside the blocks and is sized or named so."""
    declared = {each for part in model.modules() if (head := output_embeddings(part)) for each in head.modules()}
    paths = {each.name: own_path(each.name)[:-1] for each in maps}
    numbered = {name for name, path in paths.items() if any(map(str.isdigit, path[:-1]))}
    in_blocks = {name for name in numbered if paths[name][0] not in _HEAD_NAMES}
    # A layer is no head for having as many outputs as there are tokens or labels, if a hidden state is as wide.
    widths = {getattr(each.owner, "in_features", None) for each in maps if each.name in in_blocks}
    widths |= _counts(model, r".*hidden_size")
    tokens = _counts(model, r".*(vocab|codebook)_size") - widths
    labels = {1, *(count + spare for count in _counts(model, "id2label") for spare in (0, 1))} - widths
    is_chain = isinstance(unwrapped_model(model), nn.Sequential) and len(maps) > 1
    for each in maps:
        path, outputs = paths[each.name], getattr(each.owner, "out_features", None)
        is_outside, leaf = each.name not in in_blocks, "".join(path[-1:])
        is_named = not _HEAD_NAMES.isdisjoint(path) or ".".join(path) in _TOP_LEVEL_HEAD_NAMES
        is_last = is_chain and each is maps[-1] and len(path) == 1
        inputs = each.param.shape[1]
        scores_tokens = is_outside and outputs in tokens and inputs in widths and outputs > inputs
        if each.owner in declared or leaf.endswith("lm_head") or scores_tokens:
            yield each.name, Role.TOKEN_HEAD
        elif is_last or (is_outside and (is_named or outputs in labels or _OUTPUT_LAYER_NAME.fullmatch(leaf))):
            yield each.name, Role.HEAD


def _counts(model: nn.Module, keys: str) -> set[int]:
    """The numbers, or the lengths of the dicts, under these keys in the configs of the model and its parts."""
    configs = {id(config): config for part in model.modules() if (config := vars(part).get("config")) is not None}
    entries = [entry for config in configs.values() for entry in getattr(config, "__dict__", {}).items()]
    values = [value for key, value in entries if re.fullmatch(keys, key) and isinstance(value, int | dict)]
    return {len(value) if isinstance(value, dict) else value for value in values}
