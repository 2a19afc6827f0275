"""What any stand-in for a linear layer needs: autocast's casts, and the rows of a gradient that are not zero."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from altopt._compat import UNSAFE_VIEW, transforms_are_on
from altopt.kernels.backends import select_backend
from altopt.kernels.sampling.spec import on_host, thin_rows
from altopt.kernels.tensors import DTYPE_CODES

_SMALLEST_TO_PACK = 1 << 16  # Multiplications in a product. A smaller one is over before its rows could be packed.


def as_autocast_would(input: Tensor, *others: Tensor | None) -> tuple[Any, ...]:
    """torch's own layer keeps these copies, so a caller may change the originals before the backward pass."""
    operands, kind = (input, *others), input.device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return operands
    dtype = torch.get_autocast_dtype(kind)
    return tuple(each.to(dtype) if each is not None and each.dtype in DTYPE_CODES else each for each in operands)


def as_matrix(tensor: Tensor) -> Tensor:
    """One row for each position along the leading axes."""
    matrix = tensor.flatten(0, -2) if tensor.ndim > 1 else tensor[None]
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


class LiveRows(NamedTuple):
    """The gradient of a layer's output, less some rows that are all zeros. It may have no row left."""

    values: Tensor
    chosen: Tensor | None
    """The places of those rows in the whole, or None if none was left out."""
    shape: torch.Size
    """The shape of the whole."""

    def of(self, input: Tensor) -> Tensor:
        """The layer's input as a matrix that matches `values` row for row."""
        return as_matrix(input) if self.chosen is None else as_matrix(input).index_select(0, self.chosen)

    def times(self, matrix: Tensor) -> Tensor:
        """The whole gradient times `matrix`, with all of its leading axes."""
        return self.spread(self.values.mm(matrix))

    def spread(self, product: Tensor) -> Tensor:
        """A result with a row for each of `values`, with zeros for the others, and with all the leading axes."""
        leading, width = self.shape[:-1], product.shape[1]
        if self.chosen is not None:
            product = product.new_zeros(leading.numel(), width).index_copy_(0, self.chosen, product)
        return UNSAFE_VIEW(product, [*leading, width])  # Autograd will not add to a view in place.


def live_rows(grad: Tensor, inputs: int, backend: str = "auto") -> LiveRows:
    """Leave out the rows of zeros, where that pays for a layer with so many `inputs`, and takes no wait for a GPU."""
    matrix = as_matrix(grad)
    may_pack = grad.is_cpu and is_worth_packing(grad, inputs) and _only_its_values_matter(grad)
    if not (may_pack and on_host(kernels := select_backend(backend, grad.device), grad)):
        return LiveRows(matrix, None, grad.shape)
    chosen, packed, _ = thin_rows(kernels, matrix, None, len(matrix), 0)
    return LiveRows(matrix if packed is None else packed, chosen, grad.shape)


def is_worth_packing(grad: Tensor, inputs: int) -> bool:
    return grad.numel() * inputs >= _SMALLEST_TO_PACK


def _only_its_values_matter(grad: Tensor) -> bool:
    """A traced or batched gradient has none for a kernel to read, and a row of zeros may have a second derivative."""
    is_watched = torch.compiler.is_compiling() or transforms_are_on() or torch.is_grad_enabled()
    return not is_watched and type(grad) is Tensor and grad.dtype in DTYPE_CODES and not grad.is_neg()
