"""Making a model's weights narrow, and float again. Either way the model gets new `Parameter` objects."""

import functools
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from altopt import _compat
from altopt.kernels.narrow.spec import BITS
from altopt.kernels.tensors import DTYPE_CODES
from altopt.models.kinds import grouped_experts_forward, is_linear, unwrapped_model
from altopt.models.matrices import check_not_quantized
from altopt.models.roles import TOKEN_ROLES, Matrix, Role, body_of, matrices_of
from altopt.models.stand_in import installed_in
from altopt.narrow.ddp import hide_from_ddp, show_to_ddp
from altopt.narrow.masters import Home
from altopt.narrow.store import Store
from altopt.narrow.tensor import NOT_UNDER_FSDP, NarrowWeight, as_parameter

TABLE_BITS = 8
_OF_THE_CLASS = ("store", _compat.PARAMETER_MARK)
_replaced = WeakIdKeyDictionary()
"""The names of the parameters that have been taken out of their models."""
_last_saved = weakref.WeakKeyDictionary[Store, tuple[str, Callable[[], Any]]]()


class Narrowing(NamedTuple):
    """What a user has asked for."""

    bits: int
    folder: str | os.PathLike[str] | None = None

    @staticmethod
    def checked(name: str, bits: Any, folder: Any) -> "Narrowing":
        if type(bits) is not int or bits not in BITS:
            raise ValueError(f"{name} must be 4 or 8, not {bits!r}")
        if folder is not None and not (isinstance(folder, str | os.PathLike) and os.fspath(folder)):
            raise ValueError(f"master_folder must be a path, not {folder!r}")
        return Narrowing(bits, folder)


def quantize(model: nn.Module, bits: int = 4, *, master_folder: str | os.PathLike[str] | None = None) -> nn.Module:
    """Keep only codes of the model's matrices on its device, and return it. Call it before the model moves there.

    >>> import altopt, torch
    >>> model = altopt.quantize(torch.nn.TransformerEncoderLayer(128, 4, 512), bits=4)
    >>> optimizer = altopt.prepare(model, lr=1e-4)
    >>> model.state_dict()["linear1.weight"].dtype
    torch.float32

    It is the first half of `prepare(..., weight_bits=bits)`. Embeddings and the head get 8 bits. The float weights stay
    in the host's memory, or in a file in `master_folder`; without a GPU, they are always in a file.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize takes the model first, not {type(model).__name__}")
    inner, narrowing = unwrapped_model(model), Narrowing.checked("bits", bits, master_folder)
    if not (installed_in(inner) and narrow_weights_of(inner)):  # Lightning configures a prepared model again.
        make_narrow(inner, usually_narrow(inner), narrowing, "auto")
    return model


def usually_narrow(model: nn.Module) -> set[Tensor]:
    """The weights that `prepare` would project, if it is given no targets, and whose layers allow it."""
    matrices = matrices_of(model)
    usual = [*body_of(matrices), *(each for each in matrices if each.role in TOKEN_ROLES)]
    return {each.param for each in usual if _can_be_narrow(each)}


def narrow_weights_of(model: nn.Module) -> list[NarrowWeight]:
    params: Iterable[Tensor] = model.parameters()
    return [param for param in params if type(param) is NarrowWeight]


def describe(weights: list[NarrowWeight]) -> str:
    stores = [weight.store for weight in weights]
    bits = " and ".join(map(str, sorted({store.bits for store in stores})))
    megabytes = sum(each.nbytes for store in stores for each in store.codes) / 1e6
    home = f"a file in {stores[0].home.folder}" if stores[0].is_in_a_file else "the host's memory"
    return (
        f"{len(stores)} tensors are narrow, as {megabytes:,.0f} MB of codes of {bits} bits, with their floats in {home}"
    )


def make_narrow(model: nn.Module, wanted: Set[Tensor], narrowing: Narrowing, backend: str) -> dict[Tensor, Tensor]:
    """Narrow those of `wanted` whose layers allow it. Returns the new ones by the old. An error changes nothing."""
    check_not_quantized(matrices := matrices_of(model))
    tables = {each.param for each in matrices if each.role in TOKEN_ROLES}
    names = {each.param: each.name for each in reversed(matrices) if each.param in wanted and _can_be_narrow(each)}
    if not names:
        raise ValueError(
            "none of the chosen weights is that of an nn.Linear, a Conv1D, an nn.Embedding or fused experts"
        )
    check_none_was_replaced(model)
    home = Home(narrowing.folder, sum(param.numel() * param.element_size() for param in names))
    bits = {param: TABLE_BITS if param in tables else narrowing.bits for param in names}
    todo = [param for param in reversed(names) if not _is_as_asked(param, bits[param], home)]
    for param in todo:
        _check_weight(names[param], param)
    if todo and (installed := installed_in(model)):
        raise ValueError(f"the weights cannot be replaced while {min(installed)} is on; make them narrow first")
    if todo and home.uses_a_file(None):
        home.check_room([param.numel() * param.element_size() for param in todo])
    new: dict[Tensor, Tensor]
    new = {param: as_parameter(stored(names[param], param, bits[param], home, backend), False) for param in todo}
    _replace(model, new)
    _hook_state_dicts(model)
    hide_from_ddp(model)
    for owner in {each.owner for each in matrices if each.param in new and grouped_experts_forward(each.owner)}:
        # For a few tokens, transformers would pick each one's matrices by an index, which fetches the floats.
        if getattr(owner.config, _compat.EXPERTS_IMPLEMENTATION) != "eager":
            setattr(owner.config, _compat.EXPERTS_IMPLEMENTATION, "grouped_mm")
    return new


def stored(name: str, param: Tensor, bits: int, home: Home, backend: str) -> Store:
    if type(param) is NarrowWeight:
        store = Store(name, param, bits, home if home.is_chosen else param.store.home, backend)
        store.rewrite(param.store.slabs(), None)
    else:
        (store := Store(name, param, bits, home, backend)).load(param, may_keep=True)
    return store


def make_float(model: nn.Module, weights: Iterable[NarrowWeight]) -> dict[Tensor, Tensor]:
    """Give these weights their true values, on their device. Returns the new parameters by the old."""
    new: dict[Tensor, Tensor] = {weight: nn.Parameter(weight.true_values()) for weight in weights}
    _replace(model, new)
    _hook_state_dicts(model)
    return new


def make_plain(model: nn.Module) -> None:
    """Give all weights their true values. The model then is on the host, since its device might not hold them."""
    weights = narrow_weights_of(model)
    is_elsewhere = any(not weight.is_cpu for weight in weights)
    while weights:
        store = (weight := weights.pop()).store
        values = store.values_to_save() if store.is_in_a_file else store.values_on(torch.device("cpu"))
        _replace(model, {weight: nn.Parameter(values)})
        store.give_way_to(values)
    _hook_state_dicts(model)
    for module in model.modules():
        show_to_ddp(module)
    if is_elsewhere:
        model.cpu()


def check_none_was_replaced(model: nn.Module) -> None:
    """Replacing the weights of only a part of a model unties those that it shares with the rest."""
    if narrow_weights_of(model) and (stale := [name for name, param in model.named_parameters() if param in _replaced]):
        raise ValueError(
            f"{stale[0]} was tied to a weight that altopt.quantize or restore has replaced in a part of this model; "
            "call those on the whole model, or tie the weights again"
        )


def _can_be_narrow(matrix: Matrix) -> bool:
    """An embedding with a `max_norm` writes to its weight in every pass."""
    owner = matrix.owner
    if matrix.role is Role.EXPERTS:
        return matrix.param.numel() > 0
    is_table = isinstance(owner, nn.Embedding) and owner.max_norm is None and not owner.sparse
    return (is_table or is_linear(owner)) and matrix.name.rpartition(".")[2] == "weight" and matrix.param.numel() > 0


def _is_as_asked(param: Tensor, bits: int, home: Home) -> bool:
    if type(param) is not NarrowWeight or param.store.bits != bits:
        return False
    return not home.is_chosen or (param.store.home.is_chosen and param.store.home.folder == home.folder)


def _check_weight(name: str, param: Tensor) -> None:
    if hasattr(param, "device_mesh") or not vars(param).keys().isdisjoint(_compat.FLATTENED_MARKS):
        raise ValueError(f"{name} is sharded, and {NOT_UNDER_FSDP}")
    if param.dtype not in DTYPE_CODES:
        raise TypeError(f"{name} is {param.dtype}; a narrow weight must be float32, bfloat16 or float16")
    if param.is_meta:
        raise ValueError(f"{name} has no values, as in an offloaded model; load the model without a device_map")


def _replace(model: nn.Module, new: Mapping[Any, Any]) -> None:
    _refuse_stale_optimizers()
    for module in model.modules():
        own = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        for name in (name for name, param in own.items() if param in new):
            setattr(module, name, new[own[name]])
    for old, param in new.items():
        _replaced[old] = (old if type(old) is NarrowWeight else param).store.name
        param.requires_grad_(old.requires_grad)
        vars(param).update({key: value for key, value in vars(old).items() if key not in _OF_THE_CLASS})
        for hook in list(_compat.tensor_hooks(old).values()) if _compat.has_tensor_hooks(old) else ():
            param.register_hook(hook)
        if type(old.grad) is Tensor and old.device == param.device:
            param.grad = old.grad


def _hook_state_dicts(model: nn.Module) -> None:
    """Each narrow layer gets the hook, since it may be saved alone; and the model, for layers tied in later."""
    for module in model.modules():
        hooks = _compat.state_dict_hooks(module)
        for number in [number for number, hook in hooks.items() if hook is save_float_weights]:
            del hooks[number]
        if any(isinstance(param, NarrowWeight) for param in module.parameters(recurse=module is model)):
            module.register_state_dict_post_hook(save_float_weights)


def save_float_weights(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """The hook that puts true values in a `state_dict`. Pickled models name it, so it must keep its path."""
    for name, _ in module.named_parameters(remove_duplicate=False):
        entry = state.get(prefix + name)
        if type(entry) is NarrowWeight and not isinstance(entry, nn.Parameter):  # It is that under `keep_vars`.
            key, reference = _last_saved.get(entry.store, ("", lambda: None))
            is_tied = key in state and state[key] is reference()
            state[prefix + name] = state[key].detach() if is_tied else entry.store.values_to_save()
            _last_saved[entry.store] = prefix + name, weakref.ref(state[prefix + name])


@functools.cache
def _refuse_stale_optimizers() -> None:
    register_optimizer_step_pre_hook(_check_optimizer)


@_compat.never_traced
def _check_optimizer(optimizer: Optimizer, *_: Any) -> None:
    takes_narrow_ones = getattr(optimizer, "takes_narrow_weights", False)
    for param in (param for group in optimizer.param_groups for param in group["params"]):
        if param.grad is None and param.requires_grad and param in _replaced:
            raise RuntimeError(
                f"this {type(optimizer).__name__} has a parameter that the model no longer has: {_replaced[param]} "
                "was replaced by altopt.quantize, prepare or restore. Build the optimizer after those"
            )
        if type(param) is NarrowWeight and param.grad is not None and not takes_narrow_ones:
            raise TypeError(
                f"{param.store.name} is narrow, and {type(optimizer).__name__} cannot train it; "
                "use altopt.prepare(model, lr), or call altopt.restore(model) first"
            )
