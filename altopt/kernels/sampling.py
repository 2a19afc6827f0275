"""Row norms, the draw, and gathered products. Every shape is known on the host, so nothing waits for the device."""

import math

import torch
from torch import Tensor

from altopt.kernels.backends import Backend
from altopt.kernels.jobs.sampling import CERTAIN, Draw, DrawJob, Rows
from altopt.kernels.jobs.tensors import check_tensor


def row_norms(backend: Backend, rows: Rows) -> Tensor:
    """Euclidean norms in fp32, zero only for a row of zeros: where squares leave fp32, the largest entry stands in."""
    _check(backend, rows)
    norms = torch.empty(rows.height, dtype=torch.float32, device=rows.matrix.device)
    if not rows.height or not rows.width:
        return norms.zero_()
    backend.operation("sampling", "row_norms")(rows, norms)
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
) -> Draw:
    """Draw item `i` with probability `min(1, c·scores[i]·factors[i])`, with `c` such that these add up to `target`.

    `offset` is 32 random bits. `survivors` is a fraction, whose numerator is on the device, that scales the target.
    """
    size, slots, device = scores.numel(), slots_for(target), scores.device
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
    job = DrawJob(scores, factors, units, numerator, offset, out)
    job.check()
    backend.operation("sampling", "draw")(job)
    return out


def gather_rows(backend: Backend, rows: Rows, scale: Tensor | None) -> Tensor:
    """`diag(scale) · rows`, in the rows' dtype."""
    _check(backend, rows, scale)
    out = rows.matrix.new_empty(rows.height, rows.width)
    if out.numel():
        backend.operation("sampling", "gather_rows")(rows, scale, out)
    return out


def gathered_product(backend: Backend, left: Rows, right: Rows, scale: Tensor) -> Tensor:
    """`leftᵀ · diag(scale) · right`, in their dtype."""
    if left.matrix.dtype != right.matrix.dtype:
        raise TypeError(f"cannot multiply {left.matrix.dtype} by {right.matrix.dtype}")
    # A kernel that gathered and scaled as it multiplied would feed the tensor cores from registers. On Hopper, the
    # ptxas of Triton 3.6 reuses such registers while the product still reads them (triton-lang/triton, issue 11781).
    scaled, plain = gather_rows(backend, left, scale), gather_rows(backend, right, None)
    return torch.mm(scaled.T, plain, out=plain.new_empty(left.width, right.width))  # `out` keeps autocast away.


def _check(backend: Backend, rows: Rows, scale: Tensor | None = None) -> None:
    if backend.name != "reference":  # Plain PyTorch reads any tensor, fp64 too.
        rows.check()
    if scale is not None:
        check_tensor("the scale", scale, rows.matrix.device, (rows.height,), torch.float32)
