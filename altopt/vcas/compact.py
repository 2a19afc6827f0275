"""A gradient that is zero outside the kept samples, and stores only them.

Autograd sees a tensor of the full shape. Each rule below is an identity of linear algebra that computes an operation on
the kept part alone; an operation without one gets the dense tensor. So a rule can be missing, and the samples of a
block can be coupled, at a cost in time but never in the result.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from altopt import _compat
from altopt.vcas.selection import Selection

aten = torch.ops.aten
Rule = Callable[..., Any]
"""A rule takes the operation, the selection and the arguments. It returns the result, or None if it does not apply."""
RULES: dict[Any, Rule] = {}


class Compact(Tensor):
    kept: Tensor
    selection: Selection

    __torch_function__ = _compat.no_torch_function  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, kept: Tensor, selection: Selection) -> "Compact":
        shape = (kept.shape[0] // selection.kept * selection.size, *kept.shape[1:])
        self = _compat.make_wrapper_subclass(cls, shape, dtype=kept.dtype, device=kept.device)
        self.kept, self.selection = kept, selection
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Compact({dense(self)})"

    @classmethod
    @_compat.never_traced
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (rule := RULES.get(op)) and (selection := _shared_selection(args)):
            result = rule(op, selection, *args, **kwargs)
            if result is not None:
                return result
        if _compat.schema_of(op).is_mutable and (
            isinstance(args[0], Compact) or isinstance(kwargs.get("out"), Compact)
        ):
            raise RuntimeError(f"{op} changes a gradient in place inside a VCAS block; return a new tensor instead")
        args, kwargs = _compat.tree_map_only(Compact, dense, (args, kwargs))
        return op(*args, **kwargs)


def dense(grad: Any) -> Any:
    return grad.selection.scatter(grad.kept) if isinstance(grad, Compact) else grad


def rule_for(*ops: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def _shared_selection(args: Sequence[Any]) -> Selection | None:
    operands = args[0] if isinstance(args[0], list | tuple) else args
    selections = {operand.selection for operand in operands if isinstance(operand, Compact)}
    return selections.pop() if len(selections) == 1 else None


def _not_samples(grad: Tensor, *axes: int, extra: int = 0) -> bool:
    return all(axis % (grad.dim() + extra) for axis in axes)


@rule_for(
    *(aten.mul.Scalar, aten.div.Scalar, aten.div.Tensor, aten.neg.default, aten.native_dropout_backward.default),
    *(aten.gelu_backward.default, aten.silu_backward.default, aten.tanh_backward.default),
    *(aten.sigmoid_backward.default, aten.threshold_backward.default, aten.clone.default, aten.detach.default),
)
def _pointwise(op: Any, selection: Selection, grad: Any, *others: Any, **options: Any) -> Tensor | None:
    """The operation works element by element, and gives zero where the first argument is."""
    if not isinstance(grad, Compact):
        return None
    operands = []
    for other in others:
        if isinstance(other, Compact) or (isinstance(other, Tensor) and other.dim() > grad.dim()):
            return None
        per_sample = isinstance(other, Tensor) and other.dim() == grad.dim() and other.shape[0] > 1
        operands.append(selection.gather(other) if per_sample else other)
    return Compact(op(grad.kept, *operands, **options), selection)


@rule_for(aten.mul.Tensor)
def _product(op: Any, selection: Selection, left: Any, right: Any) -> Tensor | None:
    return _pointwise(op, selection, *((left, right) if isinstance(left, Compact) else (right, left)))


@rule_for(aten.masked_fill.Scalar)
def _masked(op: Any, selection: Selection, grad: Tensor, mask: Tensor, value: float) -> Tensor | None:
    return _pointwise(op, selection, grad, mask, value) if value == 0 else None


@rule_for(_compat.SOFTMAX_BACKWARD)
def _softmax(op: Any, selection: Selection, grad: Tensor, output: Tensor, axis: int, dtype: Any) -> Tensor | None:
    return _pointwise(op, selection, grad, output, axis, dtype) if _not_samples(grad, axis) else None


@rule_for(_compat.TO_COPY)
def _cast(op: Any, selection: Selection, grad: Compact, **options: Any) -> Tensor | None:
    return Compact(op(grad.kept, **options), selection) if options.get("device") in (None, grad.device) else None


@rule_for(aten.add.Tensor, aten.sub.Tensor)
def _sum_of_two(op: Any, selection: Selection, left: Any, right: Any, **options: Any) -> Tensor | None:
    if isinstance(left, Compact) and isinstance(right, Compact) and left.dim() == right.dim():
        return Compact(op(left.kept, right.kept, **options), selection)
    return None


@rule_for(aten.view.default, _compat.UNSAFE_VIEW)
def _reshape(op: Any, selection: Selection, grad: Compact, shape: list[int]) -> Tensor | None:
    if not shape or not grad.numel():
        return None
    height = shape[0] if shape[0] >= 0 else grad.numel() // math.prod(shape[1:])
    if height % selection.size:
        return None
    return Compact(grad.kept.reshape(height // selection.size * selection.kept, *shape[1:]), selection)


@rule_for(aten.expand.default, aten.slice_backward.default, aten.select_backward.default)
def _widen(op: Any, selection: Selection, grad: Compact, shape: list[int], *rest: int, **options: Any) -> Tensor | None:
    """The operation widens to `shape`, by broadcasting or by padding the axis `rest[0]` with zeros."""
    if tuple(shape) == grad.shape:
        return Compact(grad.kept, selection)
    same_samples = rest[0] % len(shape) != 0 if rest else len(shape) == grad.dim()
    return Compact(op(grad.kept, [len(grad.kept), *shape[1:]], *rest, **options), selection) if same_samples else None


@rule_for(aten.slice.Tensor, aten.select.int, aten.squeeze.dim, aten.unsqueeze.default)
def _along_axis(op: Any, selection: Selection, grad: Compact, *args: Any) -> Tensor | None:
    applies = args and _not_samples(grad, args[0], extra=op is aten.unsqueeze.default)
    return Compact(op(grad.kept, *args), selection) if applies else None


@rule_for(aten.transpose.int, aten.permute.default)
def _reorder(op: Any, selection: Selection, grad: Compact, *args: Any) -> Tensor | None:
    moved = args[0][1:] if op is aten.permute.default else args
    return Compact(op(grad.kept, *args), selection) if _not_samples(grad, *moved) else None


@rule_for(aten.cat.default, aten.stack.default)
def _join(op: Any, selection: Selection, parts: list[Any], axis: int = 0) -> Tensor | None:
    stacks = op is aten.stack.default
    applies = all(isinstance(part, Compact) for part in parts) and _not_samples(parts[0], axis, extra=stacks)
    return Compact(op([part.kept for part in parts], axis), selection) if applies else None


@rule_for(aten.sum.dim_IntList)
def _reduce(op: Any, selection: Selection, grad: Compact, axes: Any, *rest: Any, **options: Any) -> Tensor:
    total = op(grad.kept, axes, *rest, **options)
    return Compact(total, selection) if axes and _not_samples(grad, *axes) else total


@rule_for(aten.mm.default)
def _matrix_product(op: Any, selection: Selection, left: Tensor, right: Tensor) -> Tensor | None:
    return Compact(op(left.kept, dense(right)), selection) if isinstance(left, Compact) else None


@rule_for(aten.bmm.default)
def _batched_product(op: Any, selection: Selection, *factors: Tensor) -> Tensor:
    return Compact(op(*(f.kept if isinstance(f, Compact) else selection.gather(f) for f in factors)), selection)
