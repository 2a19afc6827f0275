"""Following what a model does to its logits, for as long as that needs none of their values."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from altopt import _compat
from altopt.head.operands import Operands
from altopt.kernels.softmax.spec import Curve

_aten = torch.ops.aten
_RESHAPES = (_aten.view.default, _compat.UNSAFE_VIEW, _aten.alias.default, _aten.detach.default)
_SELECTIONS = (_aten.slice.Tensor, _aten.select.int)
_UNCHANGED = Curve()
_Step = Callable[[Tensor], Tensor]


@dataclass
class Lazy:
    """The tensor `curve(rows(hidden) · weightᵀ + bias)`."""

    operands: Operands
    layout: Tensor
    """It is on the `meta` device, and has the shape, strides and dtype."""
    curve: Curve = _UNCHANGED
    rows: _Step = lambda hidden: hidden
    steps: tuple[_Step, ...] = ()
    """The model's own operations, which lead from the product to the values."""
    base: "Lazy | None" = None
    """If the last step is a view, this is what it views."""
    formed: Tensor | None = None
    moved_to: torch.device | None = None
    """Under a `device_map`, Accelerate sends a model's outputs to its inputs' GPU."""

    @property
    def is_formed(self) -> bool:
        """Whether the values exist, after which anything may have written to them."""
        return self.formed is not None or (self.base is not None and self.base.is_formed)

    def values(self, reader: str) -> Tensor:
        if self.formed is None:
            self.operands.deferral.reader = self.operands.deferral.reader or reader
            with (
                torch.inference_mode(False),
                torch.no_grad(),
                torch.autocast(self.operands.hidden.device.type, enabled=False),
            ):
                values = self.base.values(reader) if self.base else self.operands.product()
                for step in self.steps[-1:] if self.base else self.steps:
                    values = step(values)
            self.formed = values
        return self.formed

    def after(self, func: Any, args: Any, kwargs: Any) -> "Lazy | None":
        """The result of `func(self, *args, **kwargs)`, or None if it needs values."""
        if self.is_formed or torch.is_inference_mode_enabled():
            return None

        def step(tensor: Tensor) -> Tensor:
            return func(tensor, *args, **kwargs)

        if func in _RESHAPES or (func in _SELECTIONS and args):
            return self._view(step, None if func in _RESHAPES else args[0])
        curve, dtype = self._curve_after(func, args, kwargs), kwargs.get("dtype") or self.layout.dtype
        if curve is None or dtype not in (self.layout.dtype, torch.float32):
            return None
        layout = torch.empty(self.layout.shape, dtype=dtype, device="meta")
        moved_to = kwargs.get("device") or self.moved_to
        return replace(self, layout=layout, curve=curve, steps=(*self.steps, step), base=None, moved_to=moved_to)

    def _view(self, step: _Step, axis: int | None) -> "Lazy | None":
        """A view must keep each token's logits whole, along its last axis."""
        layout, earlier = step(self.layout), self.rows
        is_reshaped = axis is None or layout.shape == self.layout.shape
        if layout.shape[-1:] != self.layout.shape[-1:] or (not is_reshaped and axis in (-1, self.layout.ndim - 1)):
            return None

        def rows(hidden: Tensor) -> Tensor:
            return (
                earlier(hidden).reshape(*layout.shape[:-1], hidden.shape[-1]) if is_reshaped else step(earlier(hidden))
            )

        return replace(self, layout=layout, rows=rows, steps=(*self.steps, step), base=self)

    def _curve_after(self, func: Any, args: Any, kwargs: Any) -> Curve | None:
        (outer, inner), device = self.curve, self.operands.hidden.device
        if func in (_aten.mul.Tensor, _aten.div.Tensor) and isinstance(args[0], int | float) and 1e-9 < args[0] < 1e9:
            return Curve(outer * args[0] if func is _aten.mul.Tensor else outer / args[0], inner)
        if func is _aten.tanh.default and not inner:
            return Curve(1.0, outer)
        is_in_order = kwargs.get("memory_format") in (None, torch.preserve_format, torch.contiguous_format)
        kind = (kwargs.get("device") or device).type
        if func in (_aten.clone.default, _compat.TO_COPY) and is_in_order and kind == device.type:
            return self.curve
        return None
