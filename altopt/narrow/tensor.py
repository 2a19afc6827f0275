"""A narrow weight as a tensor of the float weight's shape and dtype.

Products and lookups use the codes. Whatever else reads it gets the true values, fetched for that call, and whatever
writes to it replaces them. So only the passes ever see a rounded value, and none is stored.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from altopt import _compat
from altopt.kernels.tensors import DTYPE_CODES
from altopt.narrow.matrix import Matrix
from altopt.narrow.store import Store

_aten = torch.ops.aten
NOT_UNDER_FSDP = "narrow weights cannot be sharded, as by FSDP2 or tensor parallelism; use DDP, or float weights"


class NarrowWeight(Tensor):
    """A view is one of these too, with the strides and the offset that it would have in the float weight."""

    store: Store
    __torch_function__ = _compat.no_torch_function  # type: ignore[assignment]

    def true_values(self) -> Tensor:
        return _viewed_as(self, self.store.values_on(self.device))

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"NarrowWeight(shape={tuple(self.shape)}, bits={self.store.bits}, {self.dtype}, device='{self.device}')"

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, new: Tensor) -> None:
        """`Module.to` assigns a converted copy, and `resize_token_embeddings` a tensor of another shape."""
        if type(new) is NarrowWeight and _is_whole(new):
            if (store := new.store) is not self.store and store.is_a_parameters:
                raise RuntimeError(f"to tie {self.store.name} to {store.name}, assign the parameter, not its data")
        elif new.dtype in DTYPE_CODES and new.ndim == self.ndim:
            store = Store(self.store.name, new, self.store.bits, self.store.home, self.store.backend_choice)
            store.load(new.true_values() if type(new) is NarrowWeight else new)
        else:
            raise TypeError(f"{self.store.name} is narrow, and cannot become {new.dtype} of shape {tuple(new.shape)}")
        Tensor.data.__set__(self, standing_for(store))  # type: ignore[attr-defined]
        if isinstance(self, nn.Parameter):
            self.store.is_a_parameters, store.is_a_parameters = False, True
        self.store = store

    def data_ptr(self) -> NoReturn:
        raise TypeError(f"{self.store.name} is narrow, so its values have no address; clone it, or call altopt.restore")

    def numpy(self, *, force: bool = False) -> Any:
        return self.true_values().numpy(force=force)

    def tolist(self) -> Any:
        return self.true_values().tolist()

    def share_memory_(self) -> NoReturn:
        raise TypeError(f"{self.store.name} is narrow, so processes cannot share it; call altopt.quantize in each")

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle has an ordinary tensor."""
        values = _viewed_as(self, self.store.values_to_save())
        plain = nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values
        return plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        """A copy stays narrow, since the float weights might not fit on the device."""
        store = self.store.copy(self.dtype, self.device)
        return as_parameter(store, self.requires_grad) if isinstance(self, nn.Parameter) else standing_for(store, self)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # In inference mode, operations such as `linear` arrive before they are taken apart.
        for attempt in (_HANDLERS.get(func.overloadpacket), type(func).decompose, _view if func.is_view else None):
            if attempt and (result := attempt(func, *args, **kwargs)) is not NotImplemented:
                return result
        return _on_true_values(func, args, kwargs)


def standing_for(store: Store, layout: Tensor | None = None) -> NarrowWeight:
    """The whole weight, or the view that has this layout."""
    place = {} if layout is None else {"strides": layout.stride(), "storage_offset": layout.storage_offset()}
    shape, kind = store.shape if layout is None else layout.shape, {"dtype": store.dtype, "device": store.device}
    with torch.inference_mode(False):  # A view must share its base's count of versions, which such a tensor lacks.
        weight = _compat.make_wrapper_subclass(NarrowWeight, shape, **place, **kind)  # type: ignore[arg-type]
    weight.store = store
    return weight


def as_parameter(store: Store, requires_grad: bool) -> nn.Parameter:
    store.is_a_parameters = True
    return nn.Parameter(standing_for(store), requires_grad)


def check_unmodified(weight: NarrowWeight, version: int) -> NarrowWeight:
    """What autograd does for a saved tensor. Saving a narrow one would cost a call into Python."""
    if _compat.version_of(weight) != version:
        raise RuntimeError(f"{weight.store.name} was modified by an inplace operation before backward()")
    return weight


def _is_whole(weight: NarrowWeight) -> bool:
    return weight.shape == weight.store.shape and weight.is_contiguous()


def _viewed_as(weight: Tensor, whole: Tensor) -> Tensor:
    return whole.as_strided(weight.shape, weight.stride(), weight.storage_offset())


def _matrix_of(weight: Any) -> tuple[Matrix, bool] | None:
    """If it is a run of one matrix's rows, those rows, and whether they are transposed."""
    if type(weight) is not NarrowWeight or weight.ndim != 2 or not weight.numel():
        return None
    height, width = weight.store.shape[-2:]
    first, column = divmod(int(weight.storage_offset()), width)
    expert, top = divmod(first, height)
    for is_transposed in (False, True):
        (count, length), strides = (each[:: -1 if is_transposed else 1] for each in (weight.shape, weight.stride()))
        if (column, length, strides) == (0, width, (width, 1)) and top + count <= height:
            matrix = weight.store.matrix(expert)
            return matrix if count == height else matrix.rows(slice(top, top + count)), is_transposed
    return None


def _view(func: Any, weight: NarrowWeight, *args: Any, **kwargs: Any) -> Any:
    if func is _aten.view.dtype:
        return NotImplemented
    if _compat.is_sharding():
        raise ValueError(NOT_UNDER_FSDP)
    layout = _viewed_as(weight, torch.empty(weight.store.shape, dtype=weight.dtype, device="meta"))
    return _compat.tree_map_only(Tensor, lambda view: standing_for(weight.store, view), func(layout, *args, **kwargs))


def _converted(func: Any, weight: NarrowWeight, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    dtype, device = dtype or weight.dtype, device or weight.device
    keeps_layout = options.get("memory_format") in (None, torch.preserve_format) and not options.get("pin_memory")
    if dtype not in DTYPE_CODES or device.type == "meta" or not keeps_layout:
        return NotImplemented
    return standing_for(weight.store.copy(dtype, device), weight)


def _product(func: Any, left: Tensor, right: Tensor, out: Tensor | None = None) -> Any:
    return _biased_product(func, None, left, right, out=out)


def _biased_product(func: Any, bias: Any, left: Tensor, right: Tensor, out: Any = None, **factors: Any) -> Any:
    operands = [each for each in (bias, left, right, out) if each is not None]
    is_usual = set(factors.values()) <= {1} and len({(each.dtype, each.device) for each in operands}) == 1
    if not is_usual or sum(type(each) is NarrowWeight for each in operands) > 1 or left.shape[1:] != right.shape[:1]:
        return NotImplemented
    if out is not None and out.shape != (len(left), right.shape[1]):
        return NotImplemented
    if found := _matrix_of(right):
        return found[0].times(left, found[1], bias, out)
    if bias is None and out is None and (found := _matrix_of(left)):
        return found[0].times(right.t(), not found[1]).t().contiguous()
    return NotImplemented


def _batched_product(func: Any, left: Tensor, right: Tensor, **out: Any) -> Any:
    if out or type(right) is not NarrowWeight or not 0 < len(left) == len(right):
        return NotImplemented
    if not right.stride(0):  # `matmul` expands a weight to a batch if the input's layout is unusual.
        return torch.mm(left.flatten(0, 1), right[0]).unflatten(0, left.shape[:2])
    return torch.stack([torch.mm(rows, matrix) for rows, matrix in zip(left, right, strict=True)])


def _grouped_product(func: Any, rows: Tensor, stack: Tensor, ends: Any = None, *others: Any, **keywords: Any) -> Any:
    is_usual = type(rows) is not NarrowWeight and (rows.ndim, stack.ndim, rows.dtype) == (2, 3, stack.dtype)
    if (
        not is_usual
        or type(stack) is not NarrowWeight
        or any(each is not None for each in (*others, *keywords.values()))
    ):
        return NotImplemented
    if _is_whole(stack) or _is_whole(stack.mT):  # type: ignore[arg-type]
        return stack.store.times_own_matrix(rows, not _is_whole(stack), ends)
    return NotImplemented


def _lookup(func: Any, weight: Tensor, ids: Tensor, *_: Any) -> Any:
    if not (found := _matrix_of(weight)) or found[1]:
        return NotImplemented
    matrix = found[0]
    # Unlike indexing, these refuse a negative id.
    codes = type(matrix.codes)(*(torch.embedding(each, ids.flatten()) for each in matrix.codes))
    update = matrix.update and (torch.embedding(matrix.update[0], ids.flatten()), matrix.update[1])
    return matrix._replace(codes=codes, update=update).decoded(weight.dtype).view(*ids.shape, matrix.width)


def _overwrite(func: Any, weight: Tensor, source: Tensor, *_: Any, **__: Any) -> Any:
    if type(weight) is not NarrowWeight or not _is_whole(weight) or type(source) is NarrowWeight:
        return NotImplemented
    weight.store.load(source.expand(weight.shape))
    return weight


def _without_values(func: Any, *args: Any, **kwargs: Any) -> Any:
    def blank(weight: Tensor) -> Tensor:
        return torch.empty((), dtype=weight.dtype, device=weight.device).expand(weight.shape)

    return func(*_compat.tree_map_only(NarrowWeight, blank, args), **kwargs)


def _on_true_values(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if torch.Tag.inplace_view in func.tags:
        raise RuntimeError(f"a narrow weight cannot change its shape in place, as by {func}")
    is_collective, wholes, origins = func.namespace == "c10d", dict[Store, Tensor](), dict[Tensor, Tensor]()

    def fetched(weight: NarrowWeight) -> Tensor:
        if weight.store not in wholes:
            wholes[weight.store] = weight.store.values_on(weight.device)
        origins[view := _viewed_as(weight, wholes[weight.store])] = weight
        return view

    plain_args, plain_kwargs = _compat.tree_map_only(NarrowWeight, fetched, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    if is_collective:
        _compat.tree_flatten(result)[0][-1].wait()
    written = _compat.tree_flatten(args)[0] if is_collective else _compat.aliased_by(func, args, kwargs, written=True)
    for store in dict.fromkeys(each.store for each in written if type(each) is NarrowWeight):
        store.load(wholes[store])
    return _compat.tree_map_only(Tensor, lambda each: origins.get(each, each), result)


_LIKE = "new_empty new_empty_strided new_zeros new_ones new_full empty_like zeros_like ones_like full_like is_same_size"
_HANDLERS: dict[Any, Callable[..., Any]] = {
    _aten.detach: lambda func, weight: standing_for(weight.store, weight),
    _compat.TO_COPY.overloadpacket: _converted,
    _aten.mm: _product,
    _aten.addmm: _biased_product,
    _aten.bmm: _batched_product,
    _compat.GROUPED_PRODUCT.overloadpacket: _grouped_product,
    _aten.embedding: _lookup,
    _aten.copy_: _overwrite,
    **{getattr(_aten, name): _without_values for name in _LIKE.split()},
}
