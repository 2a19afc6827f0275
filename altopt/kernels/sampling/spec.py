"""Every shape is known on the host, so nothing here waits for the device.

Shapes differ from one backward pass to the next, so these run at once on real tensors, with no plan.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from altopt.kernels.backends import Backend
from altopt.kernels.operation import Operation
from altopt.kernels.tensors import DTYPE_CODES, check_addressable, check_tensor

_ROW_NORMS, _DRAW, _GATHER_ROWS = (Operation("sampling", name) for name in ("row_norms", "draw", "gather_rows"))

CERTAIN = 1 << 32
"""Probabilities are whole multiples of 1 / CERTAIN, so that their running sum is exact in any order."""
WORTH_PACKING = 0.85
"""The largest share of rows that it pays to gather, to spare the products of the others."""


class Rows(NamedTuple):
    """`matrix[index]`, not yet gathered. The index comes from a draw, and is trusted to be in range."""

    matrix: Tensor
    chosen: Tensor | None = None

    def gathered(self) -> Tensor:
        return self.matrix if self.chosen is None else self.matrix.index_select(0, self.chosen)

    @property
    def height(self) -> int:
        return (self.matrix if self.chosen is None else self.chosen).shape[0]

    @property
    def width(self) -> int:
        return self.matrix.shape[1]

    def check(self) -> None:
        matrix = self.matrix
        if matrix.dim() != 2 or (matrix.stride(1) != 1 and self.width > 1):
            raise ValueError(f"a tensor of shape {tuple(matrix.shape)} and strides {matrix.stride()} has no dense rows")
        _check_real("the matrix", matrix, matrix.device, matrix.shape)
        if self.chosen is not None:
            _check_real("the row index", self.chosen, matrix.device, (self.height,), torch.int64)


class Draw(NamedTuple):
    """A fixed number of slots: the drawn items in order, then as many others as fill them, with a scale of zero.

    If any score is not finite, every slot has a scale of NaN: an overflow must not be dropped by chance.
    """

    chosen: Tensor
    scale: Tensor
    """One over the probability."""
    drawn: Tensor
    """How many slots hold a drawn item."""
    probabilities: Tensor
    """The probability of every item, drawn or not."""


class DrawJob(NamedTuple):
    """Lay the probabilities end to end, and draw the items under `offset`, `offset + CERTAIN`, and so on."""

    scores: Tensor
    factors: Tensor | None
    """They multiply `scores`, in fp64."""
    target: int
    """What the probabilities add up to, in units of 1 / CERTAIN."""
    survivors: Tensor | None
    """This count, which only the device knows, multiplies `target`."""
    offset: int
    out: Draw
    budget: float | None
    """With one, the count of scores above zero multiplies `target`, which is then only the least. See `draw`."""


class ThinJob(NamedTuple):
    """Find the rows of `grad` that are not zero, draw from them if they are more than the target, and gather them."""

    grad: Tensor
    inputs: Rows | None
    """The layer's inputs, row for row, or None if its weight needs no gradient."""
    live: Tensor
    left: Tensor | None
    right: Tensor | None
    """These two receive the scaled rows of `grad`, and those of `inputs`."""
    scores: Tensor | None
    target: int
    offset: int
    most_to_pack: int
    """Without a draw, more live rows than this are not gathered."""
    budget: float | None

    def draws_from(self, live: int) -> bool:
        return self.target < (live if self.budget is None else 1) * CERTAIN


class Thinned(NamedTuple):
    live: Tensor | None
    """The rows that have a gradient, unless nearly all do."""
    packed: Tensor | None
    """Those rows of the gradient."""
    factors: tuple[Tensor, Tensor] | None
    """`leftᵀ · right` estimates the weight's gradient. None if all rows are needed."""


def on_host(backend: Backend, tensor: Tensor) -> bool:
    """Whether `thin_rows` runs here, and a count can be read without waiting."""
    return tensor.is_cpu and backend.name in ("cpp", "reference")


def thin_rows(
    backend: Backend,
    grad: Tensor,
    inputs: Rows | None,
    target: float,
    offset: int,
    scores: Tensor | None = None,
    *,
    packs: bool = True,
    budget: float | None = None,
) -> Thinned:
    """Draw as `draw` does, by the rows' norms. It needs `on_host`.

    `scores` receives each row's product of them. Without `packs`, only a draw gathers rows.
    """
    (height, width), left, right = grad.shape, None, None
    units, most_to_pack = round(min(target, height) * CERTAIN), int(WORTH_PACKING * height) if packs else -1
    _check_budget(target, budget)
    _check_quickly(backend, grad)
    if inputs is not None:
        _check_quickly(backend, *inputs)
        if inputs.height != height or inputs.matrix.dtype is not grad.dtype or not inputs.matrix.is_cpu or units < 1:
            raise ValueError(f"cannot draw {target} of {height} rows beside {inputs.height} of {inputs.matrix.dtype}")
        slots = -(-units // CERTAIN) if budget is None else height
        left, right = grad.new_empty(slots, width), grad.new_empty(slots, inputs.width)
    if scores is not None:
        _check_real("the scores", scores, grad.device, (height,), torch.float32)
    live = grad.new_empty(height, dtype=torch.int64)
    job = ThinJob(grad, inputs, live, left, right, scores, units, offset, most_to_pack, budget)
    count, gathered = backend.implementation("sampling", "thin_rows")[1](job)

    draws, factors = job.draws_from(count), None
    if left is not None and right is not None and (draws or count <= most_to_pack):
        factors = (left, right) if gathered == slots else (left[:gathered], right[:gathered])
    if count > most_to_pack:
        return Thinned(None, None, factors)
    live = live[:count]
    return Thinned(live, factors[0] if factors and not draws else grad.index_select(0, live), factors)


def row_norms(backend: Backend, rows: Rows) -> Tensor:
    """Euclidean norms in fp32, zero only for a row of zeros: where squares leave fp32, the largest entry stands in."""
    _check(backend, rows)
    norms = torch.empty(rows.height, dtype=torch.float32, device=rows.matrix.device)
    if not rows.height or not rows.width:
        return norms.zero_()
    _function(backend, _ROW_NORMS)(rows, norms)
    return norms


def slots_for(target: float) -> int:
    """The most items that a draw of `target` on average can hold."""
    return max(1, math.ceil(round(target, 9)))  # 0.1 · 30 is not 3 in floating point.


def draw(
    backend: Backend,
    scores: Tensor,
    target: float,
    offset: int,
    *,
    factors: Tensor | None = None,
    survivors: tuple[Tensor, int] | None = None,
    budget: float | None = None,
) -> Draw:
    """Draw item `i` with probability `min(1, c·scores[i]·factors[i])`, with `c` such that these add up to `target`.

    `offset` is 32 random bits. `survivors` is a fraction, whose numerator is on the device, that scales the target.

    With a `budget`, `target` is a share of the items whose score `s` is above zero. The draw keeps one at least, and
    more than that share where its variance `Σ(1/p − 1)s²` would exceed `budget·Σs²`. So it has a slot for every item.
    """
    size, device = scores.numel(), scores.device
    slots = slots_for(target if budget is None else size)
    _check_budget(target, budget)
    if not (target > 0 and slots <= size):
        raise ValueError(f"cannot draw {target} of {size} items")
    if not 0 <= offset < CERTAIN:
        raise ValueError(f"the offset {offset} is not 32 bits")
    out = Draw(
        torch.empty(slots, dtype=torch.int64, device=device),
        torch.empty(slots, dtype=torch.float32, device=device),
        torch.empty((), dtype=torch.int64, device=device),
        torch.empty(size, dtype=torch.float32, device=device),
    )
    numerator, denominator = survivors or (None, 1)
    units = min(round(target * CERTAIN), slots * CERTAIN) // denominator
    _check_real("the scores", scores, device, (size,), torch.float32)
    if factors is not None:
        _check_real("the scores' factors", factors, device, (size,), torch.float32)
    if numerator is not None:
        _check_real("the count of survivors", numerator, device, (), torch.int64)
    _function(backend, _DRAW)(DrawJob(scores, factors, units, numerator, offset, out, budget))
    return out


def gather_rows(backend: Backend, rows: Rows, scale: Tensor | None) -> Tensor:
    """`diag(scale) · rows`, in the rows' dtype."""
    _check(backend, rows, scale)
    out = rows.matrix.new_empty(rows.height, rows.width)
    if out.numel():
        _function(backend, _GATHER_ROWS)(rows, scale, out)
    return out


def gathered_product(backend: Backend, left: Rows, right: Rows, scale: Tensor) -> Tensor:
    """`leftᵀ · diag(scale) · right`, in their dtype."""
    if left.matrix.dtype != right.matrix.dtype:
        raise TypeError(f"cannot multiply {left.matrix.dtype} by {right.matrix.dtype}")
    # A kernel that gathered and scaled as it multiplied would feed the tensor cores from registers. On Hopper, the
    # ptxas of Triton 3.6 reuses such registers while the product still reads them (triton-lang/triton, issue 11781).
    scaled, plain = gather_rows(backend, left, scale), gather_rows(backend, right, None)
    return torch.mm(scaled.T, plain, out=plain.new_empty(left.width, right.width))  # `out` keeps autocast away.


def _check_budget(target: float, budget: float | None) -> None:
    if budget is not None and not (budget >= 0 and target <= 1):
        raise ValueError(f"cannot draw a share of {target} within a budget of {budget}")


def _check_quickly(backend: Backend, matrix: Tensor, chosen: Tensor | None = None) -> None:
    is_usual = type(matrix) is Tensor and matrix.dtype in DTYPE_CODES and matrix.ndim == 2 and matrix.is_contiguous()
    if chosen is not None or not (is_usual and matrix.is_cpu and matrix.data_ptr()) or matrix.is_neg():
        _check(backend, Rows(matrix, chosen))


def _check(backend: Backend, rows: Rows, scale: Tensor | None = None) -> None:
    if backend.name != "reference":  # Plain PyTorch reads any tensor, fp64 too.
        rows.check()
    if scale is not None:
        _check_real("the scale", scale, rows.matrix.device, (rows.height,), torch.float32)


def _check_real(
    name: str, tensor: Tensor, device: torch.device, shape: Sequence[int], dtype: torch.dtype | None = None
) -> None:
    """No `dtype` means a matrix of any float type, whose rows may lie apart."""
    check_tensor(name, tensor, shape, dtype, contiguous=dtype is not None)
    check_addressable(name, tensor)
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, not {device}")


def _function(backend: Backend, operation: Operation) -> Callable[..., None]:
    return backend.implementation(operation.family, operation.name)[1]
