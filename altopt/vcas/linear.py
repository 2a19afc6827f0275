"""A linear layer whose weight gradient comes from a draw of the token rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from altopt._compat import never_traced, saved_tensors_have_hooks
from altopt.kernels.precision import widest_float
from altopt.kernels.sampling import spec as sampling
from altopt.kernels.sampling.spec import Rows
from altopt.vcas.compact import Compact
from altopt.vcas.graph import refuse_double_backward
from altopt.vcas.plan import Plan
from altopt.vcas.sampler import as_matrix


class LinearForward:
    """Stands in for the `forward` of an `nn.Linear`, or of a `Conv1D`, whose weight is the transpose."""

    previous, installed_by = None, "VCAS"

    def __init__(self, module: Any, index: int, plan: Callable[[], Plan]) -> None:
        self.module, self.index, self.plan = module, index, plan
        self.transposed = not isinstance(module, nn.Linear)

    def __call__(self, input: Tensor) -> Tensor:
        module, plan = self.module, self.plan() if torch.is_grad_enabled() else None
        # A recomputation under another plan must save the same tensors, so there even an exact pass is ours.
        if plan is None or (plan.is_exact(self.index) and (plan.replayed or not saved_tensors_have_hooks())):
            return type(module).forward(module, input)
        operands = input, module.weight, module.bias
        if (
            input.is_nested
            or not input.numel()
            or any(type(each) not in (Tensor, nn.Parameter) for each in operands[:2])
        ):
            return type(module).forward(module, input)  # Sharded or quantized: only torch's own product reads those.
        anchor = plan.anchor if operands[1].requires_grad else None
        return VcasLinear.apply(*_autocast(input.device.type, operands), anchor, self, plan)


def _autocast(device_type: str, operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """Cast as autocast would, but where autograd sees it."""
    if not (torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)):
        return operands
    dtype = torch.get_autocast_dtype(device_type)
    return tuple(each if each is None or each.dtype is torch.float64 else each.to(dtype) for each in operands)


class VcasLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, anchor: Any, layer: LinearForward, plan: Plan
    ) -> Tensor:
        ctx.layer, ctx.plan = layer, plan
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight if ctx.needs_input_grad[0] else None)
        if layer.transposed:
            output = torch.addmm(bias, x.view(-1, x.shape[-1]), weight).view(*x.shape[:-1], -1)
        else:
            output = nn.functional.linear(x, weight, bias)
        return output.detach()  # Autograd would forbid changing a view in place, as an in-place activation does.

    @staticmethod
    @never_traced
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if not ctx.plan.is_exact(ctx.layer.index):
            refuse_double_backward()
        x, weight = ctx.saved_tensors
        selection = None
        if isinstance(grad, Compact):
            if grad.dim() > 1:
                selection, grad = grad.selection, grad.kept
            else:
                grad = grad.selection.scatter(grad.kept)
        rows = as_matrix(grad)

        input_grad = weight_grad = None
        if weight is not None:
            input_grad = rows.mm(weight.T if ctx.layer.transposed else weight).view(*grad.shape[:-1], -1)
            input_grad = Compact(input_grad, selection) if selection else input_grad
        if x is not None:
            x = as_matrix(x)
            inputs = Rows(x, selection.rows(x.shape[0]) if selection else None)
            weight_grad = _weight_grad(ctx.layer, ctx.plan, rows, inputs, (selection or ctx.plan).survivors)
        return input_grad, weight_grad, rows.sum(0) if ctx.needs_input_grad[2] else None, None, None, None


def _weight_grad(layer: LinearForward, plan: Plan, grad: Tensor, inputs: Rows, survivors: Any) -> Tensor:
    """`inputs` are the rows of the layer's input that the rows of `grad` belong to."""
    ratio, backend = plan.row_ratio(layer.index), plan.sampler.backend(grad)
    variance = grad.new_zeros((), dtype=widest_float(grad.device)) if plan.probe and plan.row_ratios else None
    if ratio < 1:
        grad_norms, input_norms = (sampling.row_norms(backend, side) for side in (Rows(grad), inputs))
        draw = plan.sampler.draw(backend, grad_norms, ratio * grad.shape[0], input_norms, survivors)
        if not plan.probe:
            sources = draw.chosen if inputs.chosen is None else inputs.chosen.index_select(0, draw.chosen)
            left, right = Rows(grad, draw.chosen), Rows(inputs.matrix, sources)
            left, right = (right, left) if layer.transposed else (left, right)
            return sampling.gathered_product(backend, left, right, draw.scale)
        q = draw.probabilities.to(widest_float(grad.device))
        variance = torch.where(q == 0, 0.0, (1 / q - 1) * (grad_norms.to(q.dtype) * input_norms).square()).sum()

    x = inputs.matrix if inputs.chosen is None else inputs.matrix.index_select(0, inputs.chosen)
    weight_grad = x.T.mm(grad) if layer.transposed else grad.T.mm(x)
    if plan.probe:
        plan.probe.record_layer(layer.index, weight_grad, variance)
    return weight_grad
