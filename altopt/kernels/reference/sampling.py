"""Row norms, a systematic draw in proportion to scores, and gathered products."""

import torch
from torch import Tensor

from altopt.kernels.jobs.sampling import CERTAIN, DrawJob, Rows


def row_norms(rows: Rows, norms: Tensor) -> None:
    norms.copy_(torch.linalg.vector_norm(_gathered(rows), dim=1, dtype=torch.float64))


def draw(job: DrawJob) -> None:
    scores = job.scores.double() if job.factors is None else job.scores.double() * job.factors
    finite = scores.isfinite().all()
    target = (job.target if job.survivors is None else job.target * job.survivors.double()) / CERTAIN
    units = (_keep_probabilities(torch.where(finite, scores, 1.0), target) * CERTAIN).long()
    ends = units.cumsum(0) + job.offset
    drawn = (ends // CERTAIN > (ends - units) // CERTAIN) | ~finite

    out, slots = job.out, len(job.out.chosen)
    out.chosen.copy_(torch.argsort(~drawn, stable=True)[:slots])
    out.drawn.copy_(drawn.sum().clamp(max=slots))
    probabilities = torch.where(finite, units.double() / CERTAIN, torch.nan)
    out.probabilities.copy_(probabilities)
    out.scale.copy_(torch.where(drawn, 1 / probabilities, 0.0)[out.chosen])


def gather_rows(rows: Rows, scale: Tensor, out: Tensor) -> None:
    out.copy_(_gathered(rows) * scale[:, None])


def gathered_product(left: Rows, right: Rows, scale: Tensor, drawn: Tensor) -> Tensor:
    scaled = (_gathered(left) * scale[:, None]).to(left.matrix.dtype)
    return torch.mm(scaled.T, _gathered(right), out=scaled.new_empty(left.width, right.width))


def _keep_probabilities(scores: Tensor, target: float | Tensor) -> Tensor:
    """`Σ min(1, c·s)` is the least over k of `k + c·(the sum of all but the k largest)`; solve that for `c`."""
    rest = scores.sort().values.cumsum(0).flip(0)
    capped = torch.arange(len(scores), dtype=torch.float64, device=scores.device)
    c = torch.where(rest > 0, (target - capped) / rest, 0.0).max()
    positive = scores > 0
    return torch.where(positive.sum().double() <= target, positive.double(), (c * scores).clamp(max=1))


def _gathered(rows: Rows) -> Tensor:
    return rows.matrix if rows.chosen is None else rows.matrix.index_select(0, rows.chosen)
