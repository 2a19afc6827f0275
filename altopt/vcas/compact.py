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
_RULES: dict[Any, Rule] = {}
_PER_SAMPLE = {"input", "mean", "rstd", "query", "key", "value", "out", "logsumexp", "attn_mask", "attn_bias"}
_BIAS_ALIGNMENT = 16  # CUDA's memory-efficient attention needs each row of its bias to start on such a boundary.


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
        if (rule := _RULES.get(op)) and (selection := _shared_selection(args)):
            result = rule(op, selection, *args, **kwargs)
            if result is not None:
                return result
        if _compat.schema_of(op).is_mutable and Compact in (type(args[0]), type(kwargs.get("out"))):
            raise RuntimeError(f"{op} changes a gradient in place inside a VCAS block; return a new tensor instead")
        args, kwargs = _compat.tree_map_only(Compact, dense, (args, kwargs))
        return op(*args, **kwargs)


def dense(grad: Any) -> Any:
    return grad.selection.scatter(grad.kept) if isinstance(grad, Compact) else grad


def rule_for(*ops: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(ops, rule))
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


@rule_for(aten.native_layer_norm_backward.default, _compat.RMS_NORM_BACKWARD)
def _norm(op: Any, selection: Selection, grad: Tensor, *args: Any) -> tuple[Any, ...] | None:
    named = _by_name(op, args)
    if not isinstance(grad, Compact) or len(named["normalized_shape"]) == grad.dim():
        return None
    if (kept := _kept_arguments(grad, named)) is None:
        return None
    grad_input, *parameter_grads = op(grad.kept.contiguous(), **kept)
    return None if grad_input is None else Compact(grad_input, selection), *parameter_grads


@rule_for(*_compat.ATTENTION_BACKWARDS)
def _attention(op: Any, selection: Selection, grad: Tensor, *args: Any, **options: Any) -> tuple[Any, ...] | None:
    named = _by_name(op, args) | options
    learns_bias = named.get("grad_input_mask", [False])[-1]
    if not isinstance(grad, Compact) or learns_bias or (named["key"].shape[0], grad.dim()) != (grad.shape[0], 4):
        return None
    # A fused kernel draws its dropout mask again, from each sample's place in the batch: that needs the whole batch.
    kept = None if named["dropout_p"] else _kept_arguments(grad, named)
    if kept is None:
        whole = op(_like(named["out"], dense(grad)), *args, **options)
        grads = [None if each is None else selection.gather(each) for each in whole[:3]]
    else:
        if (bias := kept.get("attn_bias")) is not None:
            kept["attn_bias"] = _aligned(bias)
        grads = op(_like(kept["out"], grad.kept), **kept)[:3]
    unused_bias_grad = [None] * (len(_compat.schema_of(op).returns) - 3)
    return *(None if each is None else Compact(each, selection) for each in grads), *unused_bias_grad


def _by_name(op: Any, args: tuple[Any, ...]) -> dict[str, Any]:
    """The arguments after the gradient."""
    return {argument.name: value for argument, value in zip(_compat.schema_of(op).arguments[1:], args, strict=False)}


def _kept_arguments(grad: Compact, named: dict[str, Any]) -> dict[str, Any] | None:
    kept = dict(named)
    for name in _PER_SAMPLE & named.keys():
        tensor = named[name]
        if tensor is None or (name.startswith("attn_") and (tensor.dim() < 3 or tensor.shape[0] == 1)):
            continue
        if tensor.shape[:1] != grad.shape[:1] or (name.startswith("attn_") and tensor.dim() != 4):
            return None
        kept[name] = grad.selection.gather(tensor)
    return kept


def _like(output: Tensor, grad: Tensor) -> Tensor:
    """cuDNN wants the gradient in the memory order of the output."""
    return grad if grad.stride() == output.stride() else torch.empty_like(output).copy_(grad)


def _aligned(bias: Tensor) -> Tensor:
    if all(stride % _BIAS_ALIGNMENT == 0 for stride in bias.stride()[:-1]):
        return bias
    stored, width = bias[tuple(slice(None if stride else 1) for stride in bias.stride()[:-1])], bias.shape[-1]
    return torch.nn.functional.pad(stored, (0, -width % _BIAS_ALIGNMENT))[..., :width].expand(bias.shape)
