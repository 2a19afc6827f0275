"""The preconditioned step of LoRA adapters. Every choice is a `torch.where`, so the host need not wait."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from altopt.kernels.adam.reference import adam_direction
from altopt.kernels.linalg import from_host, on_host
from altopt.kernels.lora.spec import RESCUE_DAMPING, SMALLEST_PIVOT, Factor, PairJob, PairShape
from altopt.kernels.precision import widest_float
from altopt.kernels.sgd.reference import sgd_direction
from altopt.kernels.update import move_weight

_A, _B = range(2)


def step_pairs(jobs: Sequence[PairJob], skipped: Tensor) -> None:
    for index, job in enumerate(jobs):
        used = torch.full((job.shape.experts,), job.shape.experts == 1, device=skipped.device)
        trained = {side: (f, f.grad) for side, f in enumerate((job.a, job.b)) if f.grad is not None}
        for side, (_, grad) in trained.items():
            used |= _by_rank(grad, job.shape, side).ne(0).flatten(1).any(1)
        old_a = job.a.weight.clone() if job.simultaneous else job.a.weight
        for side, (factor, grad) in trained.items():
            grad = grad.to(torch.float32, copy=True)
            if job.damping is not None:
                partner = _by_rank(job.b.weight if side == _A else old_a, job.shape, 1 - side)
                rows = _by_rank(grad, job.shape, side)
                if widest_float(grad.device) is torch.float64:
                    rows.copy_(precondition(rows.double(), partner.double(), job.damping))
                else:
                    rows.copy_(from_host(_precondition_on_host(on_host(rows), on_host(partner), job.damping), rows))
            skipped[2 * index + side] = ~grad.square().isfinite().all()
            _step_factor(factor, grad, used, job.shape, side)


def precondition(grad: Tensor, partner: Tensor, damping: float) -> Tensor:
    """`(XXᵀ + δI)⁻¹ G` for each expert, with `X` the partner; both are (experts, rank, length)."""
    gram = partner @ partner.mT
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    diagonal = gram.diagonal(dim1=1, dim2=2)
    root, status = torch.linalg.cholesky_ex(gram + damping * identity)
    sound = (status == 0) & (root.diagonal(dim1=1, dim2=2).square() > SMALLEST_PIVOT * (diagonal + damping)).all(1)
    largest = diagonal.amax(1)
    raised = damping + ~sound * (RESCUE_DAMPING * torch.where(largest > 0, largest, 1.0))
    root = torch.linalg.cholesky_ex(gram + raised[:, None, None] * identity).L
    halfway = torch.linalg.solve_triangular(root, grad, upper=False)
    return torch.linalg.solve_triangular(root.mT, halfway, upper=True)


def _precondition_on_host(grad: np.ndarray, partner: np.ndarray, damping: float) -> np.ndarray:
    """`precondition` for a device without fp64. In fp32, the Gram matrix of a young `B` would keep no digit."""
    gram = np.nan_to_num(partner @ partner.swapaxes(1, 2))
    largest = gram.diagonal(axis1=1, axis2=2).max(axis=1)
    sound = np.linalg.eigvalsh(gram)[:, 0] + damping > SMALLEST_PIVOT * (largest + damping)
    raised = damping + ~sound * RESCUE_DAMPING * np.where(largest > 0, largest, 1.0)
    return np.linalg.solve(gram + raised[:, None, None] * np.eye(gram.shape[-1]), grad)


def _step_factor(factor: Factor, grad: Tensor, used: Tensor, shape: PairShape, side: int) -> None:
    by_expert = (-1, shape.experts) if side == _B and shape.interleaved else (shape.experts, -1)
    each_expert = (1, -1) if side == _B and shape.interleaved else (-1, 1)
    seed: Any = factor.seed
    coefficients: Any = factor.coefficients
    if factor.steps is not None:
        seed = seed._replace(step=factor.steps.add_(used).view(each_expert))
    if factor.corrections is not None:
        coefficients = coefficients._replace(correction=factor.corrections.view(each_expert))
    used, grad = used.view(each_expert), grad.view(by_expert)
    kept = [tensor.view(by_expert) for tensor in (factor.weight, factor.m, factor.v) if tensor is not None]
    weight, *moments = (tensor.clone() for tensor in kept)
    direction = adam_direction(grad, moments[0], moments[1], coefficients) if moments else sgd_direction(grad)
    move_weight(weight, direction, factor.move, seed)
    for old, new in zip(kept, (weight, *moments), strict=True):
        old.copy_(torch.where(used, new, old))


def _by_rank(tensor: Tensor, shape: PairShape, side: int) -> Tensor:
    """A view of either factor as (experts, rank, length)."""
    if side == _A:
        return tensor.view(shape.experts, shape.rank, -1)
    if shape.interleaved:
        return tensor.view(-1, shape.rank, shape.experts).permute(2, 1, 0)
    return tensor.view(shape.experts, -1, shape.rank).mT
