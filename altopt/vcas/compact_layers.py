"""Rules for `Compact` gradients at the fused backward operations of norms and attention."""

from typing import Any

import torch
from torch import Tensor

from altopt._compat import ATTENTION_BACKWARDS, RMS_NORM_BACKWARD, schema_of
from altopt.vcas.compact import Compact, aten, dense, rule_for
from altopt.vcas.selection import Selection

_PER_SAMPLE = {"input", "mean", "rstd", "query", "key", "value", "out", "logsumexp", "attn_mask", "attn_bias"}
_BIAS_ALIGNMENT = 16  # CUDA's memory-efficient attention needs each row of its bias to start on such a boundary.


@rule_for(aten.native_layer_norm_backward.default, RMS_NORM_BACKWARD)
def _norm(op: Any, selection: Selection, grad: Tensor, *args: Any) -> tuple[Any, ...] | None:
    named = _by_name(op, args)
    if not isinstance(grad, Compact) or len(named["normalized_shape"]) == grad.dim():
        return None
    if (kept := _kept_arguments(grad, named)) is None:
        return None
    grad_input, *parameter_grads = op(grad.kept.contiguous(), **kept)
    return None if grad_input is None else Compact(grad_input, selection), *parameter_grads


@rule_for(*ATTENTION_BACKWARDS)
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
    unused_bias_grad = [None] * (len(schema_of(op).returns) - 3)
    return *(None if each is None else Compact(each, selection) for each in grads), *unused_bias_grad


def _by_name(op: Any, args: tuple[Any, ...]) -> dict[str, Any]:
    """The arguments after the gradient."""
    return {argument.name: value for argument, value in zip(schema_of(op).arguments[1:], args, strict=False)}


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
