"""Standing in for a module of fused experts, so that each one's gradient arrives as the factors of its own tokens."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from altopt import _compat
from altopt.kernels.grouped import times_own_matrix
from altopt.low_rank.factors import Grouped
from altopt.low_rank.layers import Covered
from altopt.low_rank.weight import ProjectedWeight
from altopt.models.kinds import grouped_experts_forward
from altopt.narrow.tensor import NarrowWeight, check_unmodified


class ExpertsLayer(Covered):
    """It runs the grouped forward pass in transformers' registry, or else the module's own, and takes the products."""

    __slots__ = ("_grouped", "_weights")

    def __init__(self, module: Any, weights: dict[str, ProjectedWeight], handle: Any) -> None:
        super().__init__(module, handle)
        self._weights, self._grouped = weights, grouped_experts_forward(module) if self.wraps_nothing else None

    @_compat.never_traced
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        tensors = {getattr(module, name): weight for name, weight in self._weights.items()}
        ours = {
            tensor: weight for tensor, weight in tensors.items() if weight.is_lent_as(tensor) and tensor.requires_grad
        }
        if not (ours and self.is_on and torch.is_grad_enabled()):
            return self.own(*args, **kwargs)
        with _Grouping(self, ours):
            return self._grouped(module, *args, **kwargs) if self._grouped else self.own(*args, **kwargs)


class _Grouping(TorchFunctionMode):
    def __init__(self, layer: ExpertsLayer, weights: dict[Tensor, ProjectedWeight]) -> None:
        super().__init__()
        self._layer = layer
        self._views = {tensor: (tensor, weight, False) for tensor, weight in weights.items()}
        """For each stack and each transpose of one: the stack, its weight, and which of the two this is."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if len(args) == 2 and isinstance(args[1], Tensor) and args[1] in self._views and torch.is_grad_enabled():
            (input, _), (tensor, weight, is_transposed) = args, self._views[args[1]]
            options = tensor, is_transposed, self._layer, weight
            if _compat.is_grouped_product(func) and input.ndim == 2 and _given(kwargs) == {"offs"}:
                return _GroupedProduct.apply(input, *options, kwargs["offs"])
            if func is torch.bmm and not kwargs and not _compat.any_autocast_is_on():  # Each expert has as many rows.
                ends = torch.arange(1, len(input) + 1, dtype=torch.int32, device=input.device) * input.shape[1]
                return _GroupedProduct.apply(input.flatten(0, 1), *options, ends).unflatten(0, input.shape[:2])
        result = func(*args, **kwargs)
        if func is Tensor.transpose and args[0] in self._views and {dim % 3 for dim in args[1:]} == {1, 2}:
            tensor, weight, is_transposed = self._views[args[0]]
            self._views[result] = tensor, weight, not is_transposed
        return result


def _given(keywords: dict[str, Any]) -> set[str]:
    return {key for key, value in keywords.items() if value is not None}


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, tensor: Tensor, is_transposed: bool, layer: Any, weight: Any, ends: Any
    ) -> Any:
        is_narrow = type(tensor) is NarrowWeight
        ctx.save_for_backward(input, ends, None if is_narrow else tensor)
        ctx.narrow = (tensor, _compat.version_of(tensor)) if is_narrow else None
        ctx.is_transposed, ctx.layer, ctx.weight = is_transposed, layer, weight
        return _times(input, tensor, is_transposed, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (input, ends, tensor), grad = ctx.saved_tensors, grad.contiguous()
        tensor = check_unmodified(*ctx.narrow) if ctx.narrow else tensor
        gradient = Grouped(grad, input, ends) if ctx.is_transposed else Grouped(input, grad, ends)
        whole = ctx.layer.pass_on(ctx.weight, ctx.next_functions[1][0], gradient)
        of_input = _times(grad, tensor, not ctx.is_transposed, ends) if ctx.needs_input_grad[0] else None
        return of_input, whole, None, None, None, None


def _times(input: Tensor, tensor: Tensor, is_transposed: bool, ends: Tensor) -> Tensor:
    with torch.autocast(input.device.type, enabled=False):  # It leaves torch's grouped product alone too.
        if type(tensor) is NarrowWeight:
            return tensor.store.times_own_matrix(input, is_transposed, ends)
        return times_own_matrix(input, tensor.mT if is_transposed else tensor, ends)
