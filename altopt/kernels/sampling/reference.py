"""Row norms, a systematic draw in proportion to scores, and the scaled gather."""

import torch
from torch import Tensor

from altopt.kernels.precision import widest_float
from altopt.kernels.sampling.spec import CERTAIN, Draw, DrawJob, Rows, ThinJob
from altopt.kernels.slabs import matrix_slabs, slab_size


def row_norms(rows: Rows, norms: Tensor) -> None:
    for _, part in matrix_slabs((1, rows.height, rows.width), slab_size([rows.matrix])):
        slab = rows.matrix[part] if rows.chosen is None else rows.matrix.index_select(0, rows.chosen[part])
        slab = slab.to(torch.promote_types(slab.dtype, torch.float32))
        unit = _unit(slab)
        norms[part] = (slab / unit).square().sum(dim=1).sqrt() * unit.squeeze(1)


def draw(job: DrawJob) -> None:
    precise = widest_float(job.scores.device)
    terms = [term.to(precise) for term in (job.scores, job.factors) if term is not None]
    scores = torch.stack([term if precise is torch.float64 else term / _unit(term) for term in terms]).prod(dim=0)
    finite = scores.isfinite().all()
    target = (job.target if job.survivors is None else job.target * job.survivors.to(precise)) / CERTAIN
    units = (_keep_probabilities(torch.where(finite, scores, 1.0), target, job.budget) * CERTAIN).long()
    ends = units.cumsum(0) + job.offset
    drawn = (ends // CERTAIN > (ends - units) // CERTAIN) | ~finite

    out, slots = job.out, len(job.out.chosen)
    out.chosen.copy_(torch.argsort(~drawn, stable=True)[:slots])
    out.drawn.copy_(drawn.sum().clamp(max=slots))
    probabilities = torch.where(finite, units.to(precise) / CERTAIN, torch.nan)
    out.probabilities.copy_(probabilities)
    out.scale.copy_(torch.where(drawn, 1 / probabilities, 0.0)[out.chosen])


def gather_rows(rows: Rows, scale: Tensor | None, out: Tensor) -> None:
    out.copy_(rows.gathered() if scale is None else rows.gathered() * scale[:, None])


def thin_rows(job: ThinJob) -> tuple[int, int]:
    """Returns the counts of the live rows, and of those gathered."""
    row_norms(Rows(job.grad), norms := job.grad.new_empty(len(job.grad), dtype=torch.float32))
    rows = norms.nonzero()[:, 0]
    count, scale = len(rows), None
    job.live[:count] = rows
    if job.scores is not None:
        job.scores.copy_(norms)
    if job.inputs is None or job.left is None or job.right is None or not count:
        return count, 0
    sources = rows if job.inputs.chosen is None else job.inputs.chosen[rows]
    row_norms(Rows(job.inputs.matrix, sources), factors := norms.new_empty(count))
    if job.scores is not None:
        job.scores[rows] *= factors
    if job.draws_from(count):
        slots = min(len(job.left), count)
        out = Draw(rows.new_empty(slots), norms.new_empty(slots), rows.new_empty(()), factors.clone())
        draw(DrawJob(norms[rows], factors, job.target, None, job.offset, out, job.budget))
        chosen, scale = out.chosen[: out.drawn], out.scale[: out.drawn]
        rows, sources = rows[chosen], sources[chosen]
    elif count > job.most_to_pack:
        return count, 0
    gather_rows(Rows(job.grad, rows), scale, job.left[: len(rows)])
    gather_rows(Rows(job.inputs.matrix, sources), None, job.right[: len(rows)])
    return count, len(rows)


def _keep_probabilities(scores: Tensor, target: float | Tensor, budget: float | None) -> Tensor:
    """`Σ min(1, c·s)` is the least over k of `k + c·(the sum of all but the k largest)`; solve that for `c`.

    Likewise the variance is the most over k of `Σ s·(1/c − s)`, summed over all but the k largest.
    """
    positive = (scores > 0).to(scores.dtype)
    if budget == 0:
        return positive
    ordered = scores.sort().values
    rest, least = ordered.cumsum(0).flip(0), torch.zeros_like(scores)
    if budget is not None:
        squares = ordered.square().cumsum(0).flip(0)
        target, least = (target * positive.sum()).clamp(min=1), rest / (budget * squares[0] + squares)
    capped = torch.arange(len(scores), dtype=scores.dtype, device=scores.device)
    c = torch.where(rest > 0, torch.maximum((target - capped) / rest, least), 0.0).max()
    return torch.where((positive.sum() <= target) | (scores == 0), positive, (c * scores).clamp(max=1))


def _unit(values: Tensor) -> Tensor:
    """Each row's largest magnitude, or 1: in that unit, squares and products stay within fp32."""
    largest = values.abs().amax(dim=-1, keepdim=True)
    return torch.where(largest.isfinite() & (largest > 0), largest, 1.0)
