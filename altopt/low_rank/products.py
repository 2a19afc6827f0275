"""The autograd nodes of a layer under the low-rank pass. Each gives its layer two factors in place of a gradient.

Rows of an output's gradient that are all zero, as those of padding are, cost no product where a CPU can see them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from altopt import _compat
from altopt.kernels.backends import backend_on
from altopt.models.rows import as_autocast_would, is_worth_packing, live_rows
from altopt.narrow.tensor import NarrowWeight, check_unmodified
from altopt.optim.shards import is_dtensor


def linear(input: Tensor, tensor: Tensor, bias: Tensor | None, layer: Any) -> Tensor:
    apply = _apply_narrow_linear if type(tensor) is NarrowWeight else _apply_linear
    # A dispatch mode may keep the product, as selective checkpointing does, and must see any change to it.
    if not _compat.saved_tensors_have_hooks() or _compat.count_dispatch_modes() or is_dtensor(tensor):
        return apply(input, tensor, bias, layer, None)
    # Checkpointing stops its recomputation when the last tensor is saved. torch's own layer saves before it
    # multiplies, so a block's last product is never repeated, but a `Function` saves after its `forward`.
    output = apply(input, tensor, bias, layer, for_later := list[Callable[[], Tensor]]())
    with torch.no_grad():
        output.data = for_later[0]()
    return output


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, tensor: Tensor, bias: Any, layer: Any, for_later: Any) -> Tensor:
        """Given a list `for_later`, it leaves its product there, untaken, and returns a tensor without values."""
        ctx.layer, matrix = layer, tensor.t() if layer.is_transposed else tensor
        if _compat.any_autocast_is_on():
            input, matrix = as_autocast_would(input, matrix)
        ctx.save_for_backward(input, matrix if ctx.needs_input_grad[0] else None)
        if for_later is not None:
            for_later.append(partial(functional.linear, input, matrix, bias))
            return _without_values(input, len(matrix))
        output = functional.linear(input, matrix, bias)
        return output if bias is None else output.detach()  # Autograd would forbid changing that view in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        input, matrix = ctx.saved_tensors
        return _backward(ctx, input, grad, lambda rows: rows.matmul(matrix))


class _NarrowLinear(torch.autograd.Function):
    """`_Linear` would be right too, but each of its views and casts of a narrow weight is a call into Python."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, tensor: Any, bias: Any, layer: Any, for_later: Any) -> Tensor:
        if torch.is_autocast_enabled(input.device.type):
            input, bias = as_autocast_would(input, bias)
        elif input.dtype is not tensor.dtype:
            raise RuntimeError(f"{tensor.store.name} is {tensor.dtype}, and its layer's input {input.dtype}")
        ctx.layer, ctx.tensor, ctx.version = layer, tensor, _compat.version_of(tensor)
        ctx.save_for_backward(input)
        product = partial(_narrow_product, tensor, not layer.is_transposed, bias, input)
        if for_later is None:
            return product()
        for_later.append(product)
        return _without_values(input, tensor.shape[layer.is_transposed])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if ctx.needs_input_grad[0]:
            check_unmodified(ctx.tensor, ctx.version)
        (input,) = ctx.saved_tensors
        return _backward(ctx, input, grad, partial(_narrow_product, ctx.tensor, ctx.layer.is_transposed, None))


_apply_linear, _apply_narrow_linear = _compat.quick_apply(_Linear), _compat.quick_apply(_NarrowLinear)


def _backward(ctx: Any, input: Tensor, grad: Tensor, times_weight: Callable[[Tensor], Tensor]) -> tuple[Any, ...]:
    needs, width, rows = ctx.needs_input_grad, input.shape[-1], None
    if type(grad) is Tensor and grad.is_cpu and is_worth_packing(grad, width):
        rows = live_rows(grad, width, backend_on(ctx.layer.weight.backend_choice, grad.device).name)
        input, grad = rows.of(input), rows.values
    of_weight = ctx.layer.deliver(ctx.next_functions[1][0], input, grad)
    of_bias, of_input = grad.sum_to_size(grad.shape[-1:]) if needs[2] else None, None
    if needs[0]:
        of_input = rows.spread(times_weight(grad)) if rows else times_weight(grad)
    return of_input, of_weight, of_bias, None, None


def _narrow_product(tensor: NarrowWeight, transposed: bool, bias: Tensor | None, input: Tensor) -> Tensor:
    output = input.new_empty(*input.shape[:-1], width := tensor.shape[not transposed])
    tensor.store.matrix().times(input.reshape(-1, input.shape[-1]), transposed, bias, output.view(-1, width))
    return output


def _without_values(input: Tensor, width: int) -> Tensor:
    return input.new_empty_strided((*input.shape[:-1], width), [0] * input.ndim)


class Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, tensor: Tensor, layer: Any, *options: Any) -> Tensor:
        ctx.layer = layer
        ctx.save_for_backward(ids)
        return functional.embedding(ids, tensor, *options).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return None, ctx.layer.deliver(ctx.next_functions[1][0], *ctx.saved_tensors, grad), None, None, None, None
