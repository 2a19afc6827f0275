"""What one call of a head was given."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn import functional

from altopt import _compat
from altopt.narrow.tensor import NarrowWeight


class Layer(Protocol):
    """What a head needs of the low-rank pass, if that covers its weight."""

    def expected_columns(self) -> tuple[Tensor, bool] | None: ...
    def deliver(self, accumulator: Any, input: Tensor, output_grad: Tensor) -> Tensor | None: ...
    def hand_over(self, accumulator: Any, gradient: Any) -> Tensor | None: ...


@dataclass
class Deferral:
    """How a head's product is put off during one forward pass, and what became of it."""

    backend: str = "auto"
    is_frozen: bool = False
    """Whether the head's weight and bias get no gradient, whatever they require."""
    checks_labels: bool = True
    is_lent: bool = False
    """Whether the weight and bias may be freed while they are still needed, as FSDP2 does."""
    is_fused: bool = False
    has_ended: bool = False
    reader: str | None = None
    """The first operation that needed the logits' values."""


class Operands:
    node: Node | None = None
    """The autograd node of the product."""
    is_watched = False
    """Whether a script has asked for the gradient of the logits themselves."""

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Any, dtype: torch.dtype, layer: Layer | None, deferral: Deferral
    ) -> None:
        """`dtype` is that of the product."""
        self.hidden, self.weight, self.bias = hidden, weight, bias
        self.dtype, self.layer, self.deferral = dtype, layer, deferral
        self._held = [each.detach() for each in (weight, bias) if each is not None]
        if deferral.is_lent:
            self._held = [each.to(dtype, copy=True) for each in self._held]
        self._versions, self._sample = self._present_versions(), self._present_sample().clone()

    def matrix_and_bias(self) -> tuple[Tensor, Tensor | None]:
        matrix, *bias = (each.to(self.dtype) for each in self._held)
        return matrix, next(iter(bias), None)

    def product(self) -> Tensor:
        """Some optimizers change a weight without counting a version, so a few of its rows are compared too."""
        if self.were_modified or not torch.allclose(self._present_sample(), self._sample, 0, 0, equal_nan=True):
            raise RuntimeError(
                "the fused head computes logits when they are first read, and its weights or inputs have changed since "
                "the forward pass. Read or detach() the logits before optimizer.step(), or pass fused_head=False"
            )
        return functional.linear(self.hidden.detach().to(self.dtype), *self.matrix_and_bias())

    @property
    def were_modified(self) -> bool:
        return self._present_versions() != self._versions

    def _present_versions(self) -> list[int]:
        return [_compat.version_of(each) for each in (self.hidden, *self._held)]

    def _present_sample(self) -> Tensor:
        matrix = self._held[0]  # Every change of a narrow one is counted.
        return matrix.new_empty(0) if type(matrix) is NarrowWeight else matrix[:: 1 + len(matrix) // 16]
