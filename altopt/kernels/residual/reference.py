"""GaLore's residual `S = diag(φ)·(G − R·Bᵀ)`, found without forming `R·Bᵀ`."""

from collections.abc import Sequence

import torch

from altopt.kernels.residual.spec import NORM_EPS, ResidualJob


def measure_residual(jobs: Sequence[ResidualJob]) -> None:
    for job in jobs:
        inside = job.low_rank.square().sum(dim=-1)
        usable = inside.isfinite() & job.row_squares.isfinite()
        scale = torch.where(usable, job.direction.square().sum(dim=-1).sqrt() / (inside.sqrt() + NORM_EPS), 0.0)
        scale = torch.where(scale.isfinite(), scale, 0.0)
        whole = torch.where(usable, job.row_squares, torch.inf)
        outside = torch.where(usable, (job.row_squares - inside).clamp(min=0), 0.0)
        job.row_scale.copy_(scale)
        job.sums.copy_(torch.stack([scale.to(job.sums.dtype).square() * outside, outside, whole], dim=-1).sum(dim=-2))


def fold_residual(jobs: Sequence[ResidualJob]) -> None:
    for job in jobs:
        norm, outside, whole = job.sums.sqrt().unbind(dim=-1)
        ceiling = job.growth_limit * job.last_norm.to(norm.dtype)
        limit = torch.where((ceiling > 0) & (norm > ceiling), ceiling / norm, 1.0)
        # A stored norm near zero would switch the residual off for good.
        limited, matters = (norm * limit).float(), outside > job.negligible * whole
        job.last_norm.copy_(torch.where(matters & limited.isfinite(), limited, job.last_norm))
        job.row_scale.mul_(limit.float().unsqueeze(-1))
        scale = job.row_scale.unsqueeze(-1)
        job.direction.sub_(torch.where(scale != 0, scale * job.low_rank, 0.0))
