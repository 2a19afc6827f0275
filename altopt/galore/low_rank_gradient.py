"""A `.grad` that keeps only its projection, and acts as the matrix in the subspace that has this projection.

Zeroing, scaling, adding and the Euclidean norm work on the projection. Whatever else reads it gets the matrix, formed
for that call. Whatever else would write to it is refused, since the result need not lie in the subspace.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from altopt import _compat
from altopt.galore.geometry import BASIS_KEYS, Geometry, geometry_of
from altopt.kernels.precision import full_precision
from altopt.optim.shards import is_dtensor, replicated_like, shard_of
from altopt.optim.slots import Slot

_aten = torch.ops.aten


@dataclass(eq=False)
class Projection:
    """The sum of a weight's projected gradients since they were last zeroed."""

    weight: Tensor
    geometry: Geometry
    values: Tensor
    """In fp32, in the shape of the whole moments."""
    bases: dict[bool, Tensor]
    """Whole, by side."""
    is_renewed: bool
    """Whether the bases are new. They reach the state with the step, so a step that is skipped leaves no trace."""
    origin: list[Any]
    """The state's bases when the sum began."""
    step: int | None
    """The weight's count of steps then. None once the sum has been zeroed."""
    add_whole: Callable[[Tensor], None]

    def whole(self) -> Tensor:
        matrix = self.values
        with full_precision(matrix.device):
            for left in reversed(self.geometry.sides):
                matrix = self.bases[left] @ matrix.mT if left else matrix @ self.bases[left].mT
        return matrix

    def for_step(self, slot: Slot, state: Mapping[str, Any]) -> Slot:
        """`slot` with this process's part of the projection as its gradient."""
        if geometry_of(slot) != self.geometry or slot.group["residual"]:
            raise ValueError(f"the projection options of {slot.name} changed while low_rank_backward was on")
        shard, values = shard_of(slot.param), self.values
        for (left, basis), then in zip(self.bases.items(), self.origin, strict=True):
            now = state.get(BASIS_KEYS[left])
            if now is then or self.is_renewed or self.step is None:
                continue
            own = basis[shard.rows(len(basis))] if left and shard else basis
            if now is None or not torch.equal(now.to(own), own):
                raise RuntimeError(
                    f"the basis of {slot.name} was replaced after its gradient had been projected; "
                    "call zero_grad() when you load or edit the optimizer's state"
                )
        if shard:  # The step takes either this process's rows, or its term of a sum.
            values = values / shard.world if self.geometry.mixes_rows else values[shard.rows(len(values))]
        return slot._replace(grad=values, low_rank=True)


class LowRankGradient(Tensor):
    """`content` is a projection; or, in a view of such a gradient, the values that it had, which can only be read."""

    content: Projection | Tensor

    @staticmethod
    def __new__(cls, content: Projection | Tensor) -> "LowRankGradient":
        like = content.weight if isinstance(content, Projection) else content
        layout: dict[str, Any] = {"strides": like.stride(), "dtype": like.dtype, "device": like.device}
        self = _compat.make_wrapper_subclass(cls, like.shape, **layout)
        self.content = content
        return self

    def whole(self) -> Tensor:
        return self.content.whole().to(self.dtype) if isinstance(self.content, Projection) else self.content

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        if isinstance(self.content, Tensor):
            return repr(self.content)
        return f"LowRankGradient(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return LowRankGradient(self.content)

    @data.setter
    def data(self, new: Tensor) -> None:
        """torch's own would leave `content` as it is."""
        projection = projection_of(self)
        if projection is None or projection is not projection_of(projection.weight.grad):
            _refuse("setting .data")
        if projection_of(new) is not projection:
            projection.weight.grad = new.whole() if isinstance(new, LowRankGradient) else new

    def numpy(self, *, force: bool = False) -> Any:
        return self.whole().clone().numpy(force=force)

    def tolist(self) -> Any:
        return self.whole().tolist()

    def full_tensor(self) -> Tensor:
        """As a DTensor's: every process has the whole projection."""
        return self.whole().clone()

    def share_memory_(self) -> NoReturn:
        _refuse("share_memory_")

    def __format__(self, spec: str) -> str:
        return format(self.whole(), spec) if self.ndim == 0 else super().__format__(spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.whole().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.whole().clone()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _compat.unscale_each:  # Further down, a DTensor in a `GradScaler`'s list would be asked first.
            return _unscale(func, *args)
        return _compat.no_torch_function(func, types, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        handler, kwargs = _HANDLERS.get(func.overloadpacket), kwargs or {}
        if handler and "out" not in kwargs and (result := handler(func, *args, **kwargs)) is not NotImplemented:
            return result
        return _on_whole_matrices(func, args, kwargs)


def projection_of(grad: object) -> Projection | None:
    return grad.content if isinstance(grad, LowRankGradient) and isinstance(grad.content, Projection) else None


def _on_whole_matrices(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    is_view = False
    for at, argument in enumerate(_compat.schema_of(func).arguments):
        given = _compat.tree_flatten(args[at] if at < len(args) else kwargs.get(argument.name))[0]
        if argument.alias_info and any(isinstance(each, LowRankGradient) for each in given):
            is_view = is_view or not argument.alias_info.is_write or _refuse(func)
    if func.namespace == "c10d":  # Collectives write without saying so.
        _refuse(func)
    args, kwargs = _compat.tree_map_only(LowRankGradient, LowRankGradient.whole, (args, kwargs))
    result = func(*args, **kwargs)
    return _compat.tree_map_only(Tensor, LowRankGradient, result) if is_view else result


def _refuse(func: Any) -> NoReturn:
    raise RuntimeError(
        f"{func} cannot write to this gradient, or to a view of it: under low_rank_backward only its projection "
        "exists. It can be read, zeroed, scaled, added to and clipped by its norm. "
        "To average it, wrap the very model that low_rank_backward was given in DDP, or shard it with FSDP2"
    )


def _alias(func: Any, grad: LowRankGradient) -> Tensor:
    return LowRankGradient(grad.content)


def _zero(func: Any, grad: Tensor) -> Any:
    if not (projection := projection_of(grad)):
        return NotImplemented
    projection.values.zero_()
    projection.step, projection.is_renewed = None, False
    return grad


def _scale(func: Any, grad: Tensor, factor: Any, **rounding: Any) -> Any:
    if not (projection := projection_of(grad)) or rounding or (isinstance(factor, Tensor) and factor.numel() != 1):
        return NotImplemented
    func(projection.values, factor.full_tensor() if is_dtensor(factor) else factor)
    return grad


def _add(func: Any, grad: Tensor, other: Any, alpha: Any = 1) -> Any:
    if not (projection := projection_of(grad)) or getattr(other, "shape", None) != grad.shape:
        return NotImplemented
    if projection is not projection_of(projection.weight.grad):  # It has been taken off its weight.
        return NotImplemented
    projection.add_whole(other if alpha == 1 else other * alpha)
    return grad


def _subtract(func: Any, grad: Tensor, other: Any, alpha: Any = 1) -> Any:
    return _add(func, grad, other, -alpha)


def _norm(func: Any, grad: Tensor, order: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    """The bases are orthonormal, so the matrix has its projection's norm."""
    if not (projection := projection_of(grad)) or keepdim or dim:
        return NotImplemented
    norm = torch.linalg.vector_norm(projection.values if order == 2 else projection.whole(), order)
    return replicated_like(projection.weight, norm.to(dtype or grad.dtype))  # It is stacked with the others'.


def _one_by_one(method: Callable[..., Any], returns: bool = False) -> Callable[..., Any]:
    def handle(func: Any, grads: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(each, list) for each in args):
            return NotImplemented
        results = [method(grad, *args, **kwargs) for grad in grads]
        return results if returns else None

    return handle


def _unscale(func: Any, grads: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    if values := [projection.values for projection in map(projection_of, grads) if projection]:
        func(values, found_inf, inverse_scale)
    if others := [grad for grad in grads if not projection_of(grad)]:
        func(others, found_inf, inverse_scale)


_HANDLERS: dict[Any, Callable[..., Any]] = {
    _aten.detach: _alias,
    _aten.alias: _alias,
    _aten.zero_: _zero,
    _aten.mul_: _scale,
    _aten.div_: _scale,
    _aten.add_: _add,
    _aten.sub_: _subtract,
    _aten.linalg_vector_norm: _norm,
    _compat.EACH["zero_"]: _one_by_one(Tensor.zero_),
    _compat.EACH["mul_"]: _one_by_one(Tensor.mul_),
    _compat.EACH["div_"]: _one_by_one(Tensor.div_),
    _compat.EACH["norm"]: _one_by_one(torch.linalg.vector_norm, returns=True),
}
