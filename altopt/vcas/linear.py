"""A linear layer whose weight gradient comes from a draw of the token rows."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from altopt._compat import UNSAFE_VIEW, never_traced, saved_tensors_have_hooks
from altopt.kernels.backends import Backend
from altopt.kernels.precision import widest_float
from altopt.kernels.sampling import spec as sampling
from altopt.kernels.sampling.spec import Rows
from altopt.kernels.tensors import PLAIN_TYPES
from altopt.vcas.compact import Compact, dense
from altopt.vcas.graph import refuse_double_backward
from altopt.vcas.plan import Plan
from altopt.vcas.sampler import as_matrix, on_host
from altopt.vcas.stand_in import VcasStandIn

_SMALLEST_TO_PACK = 1 << 16  # Multiplications in a product. A smaller one is over before its rows could be packed.


class Owner(Protocol):
    """The block that a layer is in."""

    rests: bool

    def plan_of_layer(self) -> Plan | None: ...


class LinearForward(VcasStandIn):
    """It stands in for the `forward` of an `nn.Linear`, or of a `Conv1D`, whose weight is the transpose."""

    __slots__ = ("index", "owner", "size", "transposed")

    def __init__(self, module: Any, index: int, owner: Owner) -> None:
        super().__init__(module)
        self.index, self.owner = index, owner
        self.transposed, self.size = not isinstance(module, nn.Linear), module.weight.numel()

    def __call__(self, input: Tensor) -> Tensor:
        if (self.owner.rests and not saved_tensors_have_hooks()) or not self.is_on:
            return self.own(input)
        plan = self.owner.plan_of_layer() if torch.is_grad_enabled() else None
        # A recomputation under another plan must save the same tensors, so there even an exact pass is ours.
        if plan is None or (plan.is_exact(self.index) and (plan.replayed or not saved_tensors_have_hooks())):
            return self.own(input)
        operands = input, (weight := self.module.weight), self.module.bias
        if type(input) not in PLAIN_TYPES or type(weight) not in PLAIN_TYPES or input.is_nested or not input.numel():
            return self.own(input)  # Sharded or quantized: only torch's own product reads those.
        if not input.is_cpu or torch.is_autocast_enabled("cpu"):
            operands = _autocast(input.device.type, operands)
        # torch's own layer saves the input as a matrix. Where that is a copy, the caller may change the input in place.
        x = operands[0]
        saved = x if x.is_contiguous() or not weight.requires_grad else x.reshape(-1, x.shape[-1])
        return VcasLinear.apply(*operands, saved, plan.anchor if weight.requires_grad else None, self, plan)


def _autocast(device_type: str, operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """Cast as autocast would, but where autograd sees it."""
    if not (torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)):
        return operands
    dtype = torch.get_autocast_dtype(device_type)
    return tuple(each if each is None or each.dtype is torch.float64 else each.to(dtype) for each in operands)


class VcasLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, saved: Tensor, anchor: Any, layer: LinearForward, plan: Plan
    ) -> Tensor:
        ctx.layer, ctx.plan = layer, plan
        needed = ctx.needs_input_grad
        ctx.save_for_backward(saved if needed[1] else None, weight if needed[0] else None)
        if layer.transposed:
            output = torch.addmm(bias, x.view(-1, x.shape[-1]), weight).view(*x.shape[:-1], -1)
        else:
            output = nn.functional.linear(x, weight, bias)
        return output.detach()  # Autograd would forbid changing a view in place, as an in-place activation does.

    @staticmethod
    @never_traced
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        layer, plan = ctx.layer, ctx.plan
        if torch.is_grad_enabled() and not plan.is_exact(layer.index):
            refuse_double_backward()
        x, weight = ctx.saved_tensors
        selection = None
        if isinstance(grad, Compact):
            selection, grad = (grad.selection, grad.kept) if grad.ndim > 1 else (None, dense(grad))
        rows, inputs = as_matrix(grad), None
        if x is not None:
            x = as_matrix(x)
            inputs = Rows(x, selection.rows(len(x), x.device) if selection else None)

        live = input_grad = weight_grad = None
        if plan.scans(layer.index) and not plan.probe and on_host(backend := plan.sampler.backend(rows), rows):
            live, rows, weight_grad = _thinned_on_host(backend, layer, plan, rows, inputs)
        elif inputs is not None:
            weight_grad = _weight_grad(layer, plan, rows, inputs, (selection or plan).survivors)
        elif plan.measures:
            _report(layer, plan, sampling.row_norms(plan.sampler.backend(rows), Rows(rows)))
        if weight is not None:
            input_grad = rows.mm(weight.T if layer.transposed else weight)
            if live is not None:
                whole = input_grad.new_zeros(grad.shape[:-1].numel(), input_grad.shape[1])
                input_grad = whole.index_copy_(0, live, input_grad)
            input_grad = UNSAFE_VIEW(input_grad, [*grad.shape[:-1], -1])  # Autograd will not add to a view in place.
        if selection and input_grad is not None:
            input_grad = Compact(input_grad, selection)
        return input_grad, weight_grad, rows.sum(0) if ctx.needs_input_grad[2] else None, None, None, None, None


def _thinned_on_host(
    backend: Backend, layer: LinearForward, plan: Plan, grad: Tensor, inputs: Rows | None
) -> tuple[Tensor | None, Tensor, Tensor | None]:
    """Which rows are left once those without a gradient are skipped, those rows, and the weight's gradient."""
    ratio, sampler, height = plan.row_ratio(layer.index), plan.sampler, grad.shape[0]
    draws = ratio < 1 and inputs is not None
    target, offset = (max(1, ratio * plan.share * height), sampler.offset()) if draws else (height, 0)
    scores = grad.new_empty(height, dtype=torch.float32) if plan.measures else None
    packs = height * layer.size >= _SMALLEST_TO_PACK
    live, packed, factors = sampling.thin_rows(backend, grad, inputs, target, offset, scores, packs=packs)
    if scores is not None:
        _report(layer, plan, scores)
    weight_grad = None if inputs is None else _product(layer, *factors or (grad, inputs.gathered()))
    return live, grad if packed is None else packed, weight_grad


def _weight_grad(layer: LinearForward, plan: Plan, grad: Tensor, inputs: Rows, survivors: Any) -> Tensor:
    """The weight's gradient, with no shape that depends on values. `inputs` match `grad` row for row."""
    ratio, backend = plan.row_ratio(layer.index), plan.sampler.backend(grad)
    variance = grad.new_zeros((), dtype=widest_float(grad.device)) if plan.probe and plan.row_ratios else None
    if ratio < 1 or plan.measures:
        grad_norms, input_norms = (sampling.row_norms(backend, side) for side in (Rows(grad), inputs))
        if plan.measures:
            _report(layer, plan, grad_norms * input_norms)
    if ratio < 1:
        draw = plan.sampler.draw(backend, grad_norms, max(1, ratio * plan.share * len(grad)), input_norms, survivors)
        if not plan.probe:
            sources = draw.chosen if inputs.chosen is None else inputs.chosen.index_select(0, draw.chosen)
            left, right = Rows(grad, draw.chosen), Rows(inputs.matrix, sources)
            left, right = (right, left) if layer.transposed else (left, right)
            return sampling.gathered_product(backend, left, right, draw.scale)
        q = draw.probabilities.to(widest_float(grad.device))
        variance = torch.where(q == 0, 0.0, (1 / q - 1) * (grad_norms.to(q.dtype) * input_norms).square()).sum()

    weight_grad = _product(layer, grad, inputs.gathered())
    if plan.probe:
        plan.probe.record_layer(layer.index, weight_grad, variance)
    return weight_grad


def _report(layer: LinearForward, plan: Plan, scores: Tensor) -> None:
    assert plan.controller is not None
    plan.controller.add_rows(layer.index, scores, plan.share * len(scores), plan.tokens)


def _product(layer: LinearForward, grad: Tensor, inputs: Tensor) -> Tensor:
    return inputs.t().mm(grad) if layer.transposed else grad.t().mm(inputs)
