"""A linear layer whose weight gradient comes from a draw of the token rows."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from altopt._compat import never_traced, saved_tensors_have_hooks
from altopt.kernels.backends import Backend
from altopt.kernels.precision import widest_float
from altopt.kernels.sampling import spec as sampling
from altopt.kernels.sampling.spec import Draw, Rows, on_host
from altopt.kernels.tensors import PLAIN_TYPES
from altopt.models.rows import LiveRows, as_autocast_would, as_matrix, is_worth_packing, live_rows
from altopt.vcas.compact import Compact, dense
from altopt.vcas.download import start_download
from altopt.vcas.graph import refuse_double_backward
from altopt.vcas.plan import Plan
from altopt.vcas.sampler import trimmed
from altopt.vcas.stand_in import VcasStandIn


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
            operands = as_autocast_would(*operands)
        # torch's own layer saves the input as a matrix. Where that is a copy, the caller may change the input in place.
        x = operands[0]
        saved = x if x.is_contiguous() or not weight.requires_grad else x.reshape(-1, x.shape[-1])
        return VcasLinear.apply(*operands, saved, plan.anchor if weight.requires_grad else None, self, plan)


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
        inputs = None
        if x is not None:
            x = as_matrix(x)
            inputs = Rows(x, selection.rows(len(x), x.device) if selection else None)

        input_grad = weight_grad = finish = None
        if plan.scans(layer.index) and not plan.probe and on_host(backend := plan.sampler.backend(grad), grad):
            rows, weight_grad = _thinned_on_host(backend, layer, plan, grad, inputs)
        else:
            rows = LiveRows(as_matrix(grad), None, grad.shape)
            if inputs is not None:
                # Without the input's gradient to work on, a device would stand idle while the host reads a count.
                may_draw = weight is not None or plan.budget is None or plan.probe is not None
                finish = _start_weight_grad(layer, plan, rows.values, inputs, (selection or plan).survivors, may_draw)
            elif plan.measures:
                _report(layer, plan, sampling.row_norms(plan.sampler.backend(grad), Rows(rows.values)))
        if weight is not None:
            input_grad = rows.times(weight.T if layer.transposed else weight)
            input_grad = Compact(input_grad, selection) if selection else input_grad
        bias_grad = rows.values.sum(0) if ctx.needs_input_grad[2] else None
        return input_grad, finish() if finish else weight_grad, bias_grad, None, None, None, None


def _thinned_on_host(
    backend: Backend, layer: LinearForward, plan: Plan, grad: Tensor, inputs: Rows | None
) -> tuple[LiveRows, Tensor | None]:
    """The rows that are left once those without a gradient are skipped, and the weight's gradient."""
    draws, width = plan.row_ratio(layer.index) < 1 and inputs is not None, layer.size // grad.shape[-1]
    if not (draws or plan.measures):
        rows = live_rows(grad, width, backend.name)
        return rows, None if inputs is None else _product(layer, rows.values, rows.of(inputs.gathered()))

    # One call finds the live rows as well, since it takes the norms of all.
    height = (matrix := as_matrix(grad)).shape[0]
    target, budget = plan.row_target(layer.index, height) if draws else (height, None)
    offset, packs = plan.sampler.offset() if draws else 0, is_worth_packing(grad, width)
    scores = grad.new_empty(height, dtype=torch.float32) if plan.measures else None
    live, packed, factors = sampling.thin_rows(
        backend, matrix, inputs, target, offset, scores, packs=packs, budget=budget
    )
    if scores is not None:
        _report(layer, plan, scores)
    weight_grad = None if inputs is None else _product(layer, *factors or (matrix, inputs.gathered()))
    return LiveRows(matrix if packed is None else packed, live, grad.shape), weight_grad


def _start_weight_grad(
    layer: LinearForward, plan: Plan, grad: Tensor, inputs: Rows, survivors: Any, may_draw: bool
) -> Callable[[], Tensor]:
    """Draw from the rows, which `inputs` match. Returns the function that then gives the weight's gradient.

    A budget leaves the count of the drawn rows to the device. The caller queues other work while that is on its way.
    """
    draws, backend = may_draw and plan.row_ratio(layer.index) < 1, plan.sampler.backend(grad)
    variance = grad.new_zeros((), dtype=widest_float(grad.device)) if plan.probe and plan.row_ratios else None
    if draws or plan.measures:
        grad_norms, input_norms = (sampling.row_norms(backend, side) for side in (Rows(grad), inputs))
        if plan.measures:
            _report(layer, plan, grad_norms * input_norms)
    if draws:
        target, budget = plan.row_target(layer.index, len(grad))
        draw = plan.sampler.draw(backend, grad_norms, target, input_norms, survivors, budget)
        if not plan.probe:
            product = functools.partial(_drawn_product, backend, layer, grad, inputs)
            if budget is None:
                return lambda: product(draw)
            count = start_download(draw.drawn)
            return lambda: product(trimmed(draw, int(count())))
        q = draw.probabilities.to(widest_float(grad.device))
        variance = torch.where(q == 0, 0.0, (1 / q - 1) * (grad_norms.to(q.dtype) * input_norms).square()).sum()

    weight_grad = _product(layer, grad, inputs.gathered())
    if plan.probe:
        plan.probe.record_layer(layer.index, weight_grad, variance)
    return lambda: weight_grad


def _drawn_product(backend: Backend, layer: LinearForward, grad: Tensor, inputs: Rows, draw: Draw) -> Tensor:
    sources = draw.chosen if inputs.chosen is None else inputs.chosen.index_select(0, draw.chosen)
    left, right = Rows(grad, draw.chosen), Rows(inputs.matrix, sources)
    left, right = (right, left) if layer.transposed else (left, right)
    return sampling.gathered_product(backend, left, right, draw.scale)


def _report(layer: LinearForward, plan: Plan, scores: Tensor) -> None:
    assert plan.controller is not None
    plan.controller.add_rows(layer.index, scores, plan.share * len(scores), plan.tokens)


def _product(layer: LinearForward, grad: Tensor, inputs: Tensor) -> Tensor:
    return inputs.t().mm(grad) if layer.transposed else grad.t().mm(inputs)
