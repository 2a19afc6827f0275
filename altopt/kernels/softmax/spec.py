"""The number of rows differs from one batch to the next, so this runs at once on real tensors, with no plan."""

from typing import NamedTuple

import torch
from torch import Tensor

from altopt.kernels.backends import Backend
from altopt.kernels.operation import Operation
from altopt.kernels.tensors import check_addressable, check_tensor

_SOFTMAX_GRADIENT = Operation("softmax", "softmax_gradient")


class Curve(NamedTuple):
    """How a product `x` becomes a logit: `outer · x`, or under a soft cap `outer · tanh(inner · x)`."""

    outer: float = 1.0
    inner: float = 0.0
    """It is zero if there is no cap."""

    @property
    def slope(self) -> float:
        """The derivative at zero."""
        return self.outer * (self.inner or 1.0)

    def of(self, products: Tensor) -> Tensor:
        return self.outer * ((self.inner * products).tanh() if self.inner else products)


class Summary(NamedTuple):
    """The columns of a job's `summary`, which has a row for each token. `p` is the token's softmax."""

    largest: Tensor
    """The largest logit, divided by the curve's `outer`."""
    log_sum: Tensor
    """The log-sum-exp, less the largest logit."""
    loss: Tensor
    entropy: Tensor
    mean_logit: Tensor
    log_sum_of_squares: Tensor
    """`log Σp²`."""
    is_top: Tensor
    """It is 1 if the target is the first of the largest products, and otherwise 0."""


class SoftmaxJob(NamedTuple):
    """Replace each row of products by the gradient of its cross-entropy, times `gain / curve.slope`.

    A target that is not one of the row's columns has no term of its own in the gradient, and a loss of zero.
    """

    products: Tensor
    targets: Tensor
    summary: Tensor
    curve: Curve = Curve()
    gain: float = 1.0
    is_summarised: bool = False
    """Whether an earlier job has filled `summary`. It is then only read, and the products may be a part of each row."""

    def check(self) -> None:
        height, width = self.products.shape
        if not (width and self.curve.outer > 0 and self.curve.inner >= 0):
            raise ValueError(f"a softmax needs a column and a rising curve, not {width} and {self.curve}")
        layouts = ((height, width), None), ((height,), torch.int64), ((height, len(Summary._fields)), torch.float32)
        for name, tensor, (shape, dtype) in zip(self._fields[:3], self[:3], layouts, strict=True):
            check_tensor(name, tensor, shape, dtype)
            check_addressable(name, tensor)
            if tensor.device != self.products.device:
                raise ValueError(f"{name} is on {tensor.device}, not {self.products.device}")


def softmax_gradient(backend: Backend, job: SoftmaxJob) -> None:
    job.check()
    if len(job.products):
        backend.implementation(_SOFTMAX_GRADIENT.family, _SOFTMAX_GRADIENT.name)[1](job)
