"""A `.grad` that keeps only its projection, and acts as the matrix in the subspace that has this projection.

Zeroing, scaling, adding and the Euclidean norm work on the projection. Whatever else reads it gets the matrix, formed
for that call. Whatever else would write to it is refused, since the result need not lie in the subspace.
For a weight that is split it is the local part of a DTensor, as any other gradient is. It then has only this process's
rows of the projection, so its norm is a term of the whole one's, and a read needs every process.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from altopt import _compat
from altopt.kernels.precision import full_precision
from altopt.low_rank.factors import Gradient, Product
from altopt.low_rank.geometry import Bases, Geometry
from altopt.low_rank.tiling import Tiling
from altopt.optim.shards import Cut, is_dtensor, local, split_like

_aten = torch.ops.aten


class Pending(NamedTuple):
    """What the step needs to choose a basis within a span that a GPU's backward pass has found."""

    previous: Tensor
    gram: Tensor | None
    """That of the search's last round, or None if the span is the whole space."""


@dataclass(eq=False, slots=True)
class Projection:
    """The sum of a weight's projected gradients since they were last zeroed."""

    owner: Callable[[], Any]
    """A weak reference to the `ProjectedWeight`. Python's collector cannot see a cycle that runs through a `.grad`."""
    tiling: Tiling
    values: Tensor
    bases: Bases
    """Both are in fp32, and this process's rows."""
    is_renewed: bool
    """Whether the bases are new. They reach the state with the step, so a step that is skipped leaves no trace."""
    step: int | None
    """The weight's count of steps when the sum began. None once the sum has been zeroed."""
    unprojected: Tensor | None = None
    """A whole gradient that waits for the other processes, since they cannot know yet that it needs a basis."""
    undetermined: int = 0
    """How many columns of new bases the gradient so far has left open. While there are some, they hold all of it."""
    pending: Pending | None = None
    is_ill_founded: bool = False
    """Whether new bases came from a far poorer gradient than the step's, so that the next step should try again."""
    waiting: set[int] | None = None
    """For a stack, the experts whose next gradient brings a basis. It is None until someone asks."""
    held: dict[int, list[Gradient]] = field(default_factory=dict)
    """Their gradients, until they have it."""
    renewed: set[int] = field(default_factory=set)

    @property
    def geometry(self) -> Geometry:
        return self.tiling.geometry

    def forget(self) -> None:
        """The sum has been zeroed."""
        Projection.__init__(self, self.owner, self.tiling, self.values, self.bases, False, None, pending=self.pending)

    def waiting_factors(self) -> list[Tensor]:
        """One factor of each gradient that still waits for a basis, so that scaling these scales those."""
        terms: list[Any] = [term for each in self.held.values() for term in each]
        return [term[0] for term in terms] + ([] if self.unprojected is None else [self.unprojected])

    def gathered(self) -> "Projection":
        """The same with whole tensors, which are its own unless it is split. Every process must call."""
        tiling, pending = self.tiling, self.pending
        if pending:
            pending = pending._replace(previous=tiling.basis(self.geometry.sides[0]).whole(pending.previous))
        tensors = {"values": tiling.thin.whole(self.values), "bases": tiling.whole_bases(self.bases)}
        return replace(self, tiling=Tiling(self.geometry, Cut(), Cut()), pending=pending, **tensors)  # type: ignore[arg-type]

    def take_own(self, whole: "Projection") -> None:
        """Take over what has become of the result of `gathered`."""
        self.values = whole.values[self.tiling.thin.own].clone() if self.tiling.is_split else whole.values
        self.bases, self.pending = self.tiling.own_bases(whole.bases), None
        self.is_renewed, self.is_ill_founded = whole.is_renewed, whole.is_ill_founded

    def matrix(self) -> Tensor:
        """This process's tile of the gradient in the subspace. Every process must call."""
        own, tiling = self, self.tiling._replace(lent=())
        if tiling.is_split and not self.geometry.stack:
            own = self.gathered()
            own.values, own.bases = own.values[tiling.thin.tile], tiling.tile_bases(own.bases)
        with full_precision(own.values.device):
            down, across = Product.in_subspace(own.values, own.bases)
            return down.mT @ across

    def live_weight(self) -> Any:
        """The `ProjectedWeight`, if this is still its gradient."""
        weight = self.owner()
        return weight if weight and projection_of(weight.param.grad) is self else None


class LowRankGradient(Tensor):
    """`content` is a projection; or, in a view of such a gradient, the values that it had, which can only be read."""

    content: Projection | Tensor
    __torch_function__ = _compat.no_torch_function  # type: ignore[assignment]

    def matrix(self) -> Tensor:
        content = self.content
        return content.matrix().to(self.dtype).view(self.shape) if isinstance(content, Projection) else content

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        if isinstance(self.content, Tensor):
            return repr(self.content)
        return f"LowRankGradient(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return standing_for(self.content, self)

    @data.setter
    def data(self, new: Tensor) -> None:
        """torch's own setter would leave `content` as it is."""
        projection = projection_of(self)
        if projection is None or projection.tiling.is_split or not (weight := projection.live_weight()):
            _refuse("setting .data")
        if projection_of(new) is not projection:
            weight.param.grad = new.matrix() if isinstance(new, LowRankGradient) else new

    def numpy(self, *, force: bool = False) -> Any:
        return self.matrix().clone().numpy(force=force)

    def tolist(self) -> Any:
        return self.matrix().tolist()

    def share_memory_(self) -> NoReturn:
        _refuse("share_memory_")

    def __format__(self, spec: str) -> str:
        return format(self.matrix(), spec) if self.ndim == 0 else super().__format__(spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.matrix().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.matrix().clone()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        handler, kwargs = _HANDLERS.get(func.overloadpacket), kwargs or {}
        if handler and "out" not in kwargs and (result := handler(func, *args, **kwargs)) is not NotImplemented:
            return result
        return _on_whole_matrices(func, args, kwargs)


_compat.FOREACH_TYPES.append(LowRankGradient)  # Or clipping would take every gradient, of any type, one by one.


def standing_for(content: Projection | Tensor, like: Tensor) -> LowRankGradient:
    grad = _compat.make_wrapper_subclass(
        LowRankGradient, like.shape, like.stride(), dtype=like.dtype, device=like.device
    )
    grad.content = content
    return grad


def projection_of(grad: Any) -> Projection | None:
    if type(grad) is not LowRankGradient and (grad is None or type(grad := local(grad)) is not LowRankGradient):
        return None
    return grad.content if type(grad.content) is Projection else None


def as_plain(gradient: Any) -> Tensor:
    """This process's part of any gradient, as an ordinary dense tensor. That of a projection stays in fp32."""
    if projection := projection_of(gradient):
        return projection.matrix().view(local(gradient).shape)
    return part.matrix() if isinstance(part := local(gradient), LowRankGradient) else part.to_dense()


def layers_tile(gradient: Any, param: Any, data_axes: int) -> Tensor:
    """The part of a gradient that `param`'s layer computes on. As a DTensor, it may be placed in any way."""
    if not is_dtensor(gradient):
        return as_plain(gradient)
    from torch.distributed.tensor import Replicate

    mesh, placements = gradient.device_mesh, [*[Replicate()] * data_axes, *param.placements[data_axes:]]
    plain = split_like(gradient, as_plain(gradient), gradient.shape)
    return plain.redistribute(mesh, placements[-mesh.ndim :]).to_local()


def _on_whole_matrices(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    written, viewed = (_compat.aliased_by(func, args, kwargs, written=each) for each in (True, False))
    if LowRankGradient in map(type, written) or func.namespace == "c10d":  # Collectives write without saying so.
        _refuse(func)
    is_view = LowRankGradient in map(type, viewed)
    args, kwargs = _compat.tree_map_only(LowRankGradient, LowRankGradient.matrix, (args, kwargs))
    result = func(*args, **kwargs)
    return _compat.tree_map_only(Tensor, lambda view: standing_for(view, view), result) if is_view else result


def _refuse(func: Any) -> NoReturn:
    raise RuntimeError(
        f"{func} cannot write to this gradient, or to a view of it: under low_rank_backward only its projection "
        "exists. It can be read, zeroed, scaled, added to and clipped by its norm. "
        "To average it, wrap the very model that altopt was given in DDP, or shard it with FSDP2"
    )


def _alias(func: Any, grad: LowRankGradient, shape: Any = None) -> Any:
    return standing_for(grad.content, grad) if shape is None or shape == list(grad.shape) else NotImplemented


def _add(func: Any, grad: Tensor, other: Any, alpha: Any = 1) -> Any:
    projection = projection_of(grad)
    if not projection or getattr(other, "shape", None) != grad.shape or not (weight := projection.live_weight()):
        return NotImplemented
    alpha = -alpha if func.overloadpacket is _aten.sub_ else alpha
    weight.add_own_part(other if alpha == 1 else other * alpha)
    return grad


def _on_values(func: Any, grads: Any, *numbers: Any, **rounding: Any) -> Any:
    """Zero, scale or unscale a gradient, or a list of them, by doing so to the projections: one launch for a list."""
    is_list = isinstance(grads, list)
    listed = grads if is_list else [grads]
    projections = list(map(projection_of, listed))
    values = [each.values if each else grad for each, grad in zip(projections, listed, strict=True)]
    if rounding or LowRankGradient in map(type, [*values, *numbers]) or not all(map(_is_one_number, numbers)):
        return NotImplemented
    for alike in _by_dtype(values):
        func([values[at] for at in alike] if is_list else values[0], *numbers)
    for projection in filter(None, projections):
        if not numbers:
            projection.forget()
        elif projection.held or projection.unprojected is not None:
            for factor in projection.waiting_factors():
                func([factor] if is_list else factor, *numbers)
    return None if is_list else grads


def _is_one_number(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else not isinstance(value, list)


def _norm(func: Any, grad: Tensor, order: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return NotImplemented if keepdim or dim else _norms(func, [grad], order, dtype)[0]


def _norms(func: Any, grads: list[Any], order: Any = 2, dtype: Any = None) -> list[Tensor]:
    if order != 2:  # No two whole matrices are alive at once.
        wholes = (grad.matrix() if type(grad) is LowRankGradient else grad for grad in grads)
        return [torch.linalg.vector_norm(whole, order, dtype=dtype) for whole in wholes]
    # The bases are orthonormal, so a projection has the norm of its matrix.
    contents = [grad.content if type(grad) is LowRankGradient else grad for grad in grads]
    thin: list[Any] = [each.values if type(each) is Projection else each for each in contents]
    norms: dict[int, Tensor] = {}
    for alike in _by_dtype(thin, grads):
        wanted, found = dtype or grads[alike[0]].dtype, _compat.norm_of_each([thin[at] for at in alike])
        norms.update(zip(alike, found if found[0].dtype is wanted else torch.stack(found).to(wanted), strict=True))
    return [norms[at] for at in range(len(grads))]


def _by_dtype(*lists: list[Tensor]) -> list[list[int]]:
    """Indices that agree in every list's dtype. torch takes a list in one launch only if it has one dtype."""
    alike: dict[Any, list[int]] = {}
    for at, dtypes in enumerate(zip(*([tensor.dtype for tensor in each] for each in lists), strict=True)):
        alike.setdefault(dtypes, []).append(at)
    return list(alike.values())


_HANDLERS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((_aten.detach, _aten.alias, _aten.view), _alias),
    **dict.fromkeys((_aten.add_, _aten.sub_), _add),
    **dict.fromkeys((_aten.zero_, _aten.mul_, _aten.div_), _on_values),
    **{_compat.EACH[name]: _on_values for name in ("zero_", "mul_", "div_", "unscale_")},
    _aten.linalg_vector_norm: _norm,
    _compat.EACH["norm"]: _norms,
}
