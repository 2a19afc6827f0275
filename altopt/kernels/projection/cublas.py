"""The `cuda` backend: cuBLAS multiplies, in slabs, and CUDA kernels do the rest."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from altopt import _compat
from altopt.kernels.native.libraries import Library
from altopt.kernels.operands import address
from altopt.kernels.operation import launch_native
from altopt.kernels.plan import Plan
from altopt.kernels.projection.spec import MATRICES_RECORD, PROJECT_RECORD, ProjectBackJob, ProjectJob, matrix_fields
from altopt.kernels.random import SEED_RECORD
from altopt.kernels.records import Record
from altopt.kernels.slabs import matrix_slabs, stacked
from altopt.kernels.update import MOVE_RECORD, Move

SLAB_RECORD = Record(
    "SlabRecord",
    f"{'; '.join(map(MATRICES_RECORD.member, ('weight', 'grad', 'scale')))}; pointer update; "
    f"int stack rows columns row_step column_step; {SEED_RECORD.member('seed')}; {MOVE_RECORD.member('move')}",
)
_SMALLEST_SLAB, _LARGEST_SLAB = 1 << 18, 1 << 26
"""These count elements. Below the first, launches would cost more than the memory saved is worth."""


def project(library: Library, plan: Plan, jobs: Sequence[ProjectJob]) -> None:
    size = _slab_size(plan, [job.grad for job in jobs])
    for job, basis in zip(jobs, _as_inputs(plan, [(job.basis, job.grad) for job in jobs]), strict=True):
        grad, low_rank = stacked(job.grad.mT if job.left else job.grad), stacked(job.low_rank)
        in_place = grad.dtype is basis.dtype and (grad.is_contiguous() or grad.mT.is_contiguous())
        for matrices, rows in matrix_slabs(grad.shape, grad.numel() if in_place else size):
            with plan.scope():
                slab = grad[matrices, rows]
                if not in_place:
                    slab, original = plan.scratch(slab.shape, basis.dtype), slab
                    plan.call(Tensor.copy_, slab, original)
                plan.call(_multiply, slab, basis[matrices], low_rank[matrices, rows])
    measured = [job.row() for job in jobs if job.row_squares is not None]
    launch_native(library, plan, "row_squares", PROJECT_RECORD, measured)


def project_back(library: Library, plan: Plan, jobs: Sequence[ProjectBackJob]) -> None:
    size = _slab_size(plan, [job.weight for job in jobs])
    factors = _as_inputs(plan, [(factor, job.weight) for job in jobs for factor in (job.direction, job.basis)])
    for job, direction, basis in zip(jobs, factors[::2], factors[1::2], strict=True):
        _project_back(library, plan, job._replace(direction=direction, basis=basis), size)


def _project_back(library: Library, plan: Plan, job: ProjectBackJob, size: int) -> None:
    """Work on the weight, or its transpose if that is how it lies in memory."""
    flipped = job.weight.stride(-2) < job.weight.stride(-1)
    weight = stacked(job.weight.mT if flipped else job.weight)
    down, across = (job.direction, job.basis.mT) if job.left == flipped else (job.basis, job.direction.mT)
    if weight.dtype is torch.float32 and job.grad is None and weight.is_contiguous():
        plan.call(_move_by_product, weight, down, across, job.move)
        return

    grad = scale = None
    if job.grad is not None and job.row_scale is not None:
        grad = stacked(job.grad.mT if flipped else job.grad)
        scale = job.row_scale.unsqueeze(-1 if job.left == flipped else -2).expand(weight.shape)
    _, height, width = weight.shape
    steps = (1, height) if flipped else (width, 1)
    for matrices, rows in matrix_slabs(weight.shape, size):
        with plan.scope():
            update = plan.scratch(weight[matrices, rows].shape)
            plan.call(_multiply, down[matrices, rows], across[matrices], update)
            slabs = (None if each is None else each[matrices, rows] for each in (weight, grad, scale))
            seed = job.seed.skipping(matrices.start * height * width + rows.start * steps[0])
            row = *sum(map(matrix_fields, slabs), ()), address(update), *update.shape, *steps, *seed, *job.move
            launch_native(library, plan, "move_slab", SLAB_RECORD, [row])


def _as_inputs(plan: Plan, factors: Sequence[tuple[Tensor, Tensor]]) -> list[Tensor]:
    """Each fp32 factor as a stack, in the dtype that suits the matrix beside it. One call converts them all."""
    dtypes = (_input_dtype(matrix.dtype, plan.device) for _, matrix in factors)
    pairs = [
        (factor if dtype is torch.float32 else plan.scratch(factor.shape, dtype), factor)
        for (factor, _), dtype in zip(factors, dtypes, strict=True)
    ]
    if copies := [(copy, factor) for copy, factor in pairs if copy is not factor]:
        plan.call(_compat.copy_each, *zip(*copies, strict=True), serves=())
    return [stacked(copy) for copy, _ in pairs]


def _multiply(a: Tensor, b: Tensor, out: Tensor) -> None:
    """A batched product with fp32 sums and output."""
    if a.dtype is torch.float32 or a.is_cpu:  # Only a GPU multiplies bf16 into fp32; widening is exact.
        torch.bmm(a.float(), b.float(), out=out)
    else:
        torch.bmm(a, b, out_dtype=torch.float32, out=out)


def _move_by_product(weight: Tensor, down: Tensor, across: Tensor, move: Move) -> None:
    weight.baddbmm_(down, across, beta=move.keep, alpha=-move.lr * move.keep)


@functools.cache
def _input_dtype(matrix: torch.dtype, device: torch.device) -> torch.dtype:
    """A bf16 matrix gets bf16 factors, except on a T4, which lacks them. Gradients would leave fp16's range."""
    is_offered = device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if matrix is torch.bfloat16 and is_offered else torch.float32


def _slab_size(plan: Plan, matrices: Sequence[Tensor]) -> int:
    """A slab takes an eighth of the largest matrix's memory or, to save launches, a 32nd of the whole model's."""
    largest = max(matrix.nbytes for matrix in matrices)
    return max(_SMALLEST_SLAB, largest // 8 // 4, min(plan.weight_bytes // 32 // 4, _LARGEST_SLAB))
