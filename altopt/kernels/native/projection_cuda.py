"""GaLore's two products for the `cuda` backend: cuBLAS multiplies, in slabs, and CUDA kernels do the rest."""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from altopt.kernels.jobs.projection import PROJECT_RECORD, ProjectBackJob, ProjectJob
from altopt.kernels.jobs.records import ORIGIN, WEIGHT_RULE, RecordFormat, strided
from altopt.kernels.jobs.tensors import DTYPE_CODES
from altopt.kernels.native.libraries import Library
from altopt.kernels.precision import full_precision

_SLAB_RECORD = RecordFormat(  # SlabRecord in csrc/cuda/move_slab.cu
    f"{strided('weight')} {strided('grad')} {strided('scale')} *update stack rows columns row_step column_step "
    f"{ORIGIN} {WEIGHT_RULE}"
)
_SMALLEST_SLAB = 2**18
"""In elements. Below it, launches would cost more than the memory saved is worth."""


def project(library: Library, jobs: Sequence[ProjectJob]) -> None:
    slab_size = _slab_size([job.grad for job in jobs])
    with full_precision(jobs[0].grad.device):
        for job in jobs:
            grad, low_rank = _stacked(job.grad.mT if job.left else job.grad), _stacked(job.low_rank)
            basis = _stacked(job.basis).to(_input_dtype(grad))
            in_place = grad.dtype is basis.dtype and _is_dense(grad)
            for matrices, rows in _slabs(grad.shape, grad.numel() if in_place else slab_size):
                _multiply(grad[matrices, rows].to(basis.dtype), basis[matrices], low_rank[matrices, rows])
    measured = [job.record() for job in jobs if job.row_squares is not None]
    library.run("row_squares", PROJECT_RECORD, measured, jobs[0].grad.device)


def project_back(library: Library, jobs: Sequence[ProjectBackJob]) -> None:
    slab_size = _slab_size([job.weight for job in jobs])
    with full_precision(jobs[0].weight.device):
        for job in jobs:
            _project_back(library, job, slab_size)


def _project_back(library: Library, job: ProjectBackJob, slab_size: int) -> None:
    """Works on the weight, or its transpose if that is how it lies in memory."""
    flipped = job.weight.stride(-2) < job.weight.stride(-1)
    weight = _stacked(job.weight.mT if flipped else job.weight)
    down, across = (job.direction, job.basis) if job.left == flipped else (job.basis, job.direction)
    down, across = _stacked(down).to(_input_dtype(weight)), _stacked(across).to(_input_dtype(weight)).mT
    if weight.dtype is torch.float32 and job.grad is None and weight.is_contiguous():
        weight.baddbmm_(down, across, beta=job.move.keep, alpha=-job.move.lr * job.move.keep)
        return

    grad = scale = None
    if job.grad is not None and job.row_scale is not None:
        grad = _stacked(job.grad.mT if flipped else job.grad)
        scale = job.row_scale.unsqueeze(-1 if job.left == flipped else -2).expand(weight.shape)
    _, height, width = weight.shape
    row_step, column_step = (1, height) if flipped else (width, 1)
    for matrices, rows in _slabs(weight.shape, slab_size):
        part = down[matrices, rows]
        update = part.new_empty((*part.shape[:2], width), dtype=torch.float32)
        _multiply(part, across[matrices], update)
        offset = job.origin.offset + matrices.start * height * width + rows.start * row_step
        record = _SLAB_RECORD.pack(
            *_slab_words(weight, matrices, rows),
            *_slab_words(grad, matrices, rows),
            *_slab_words(scale, matrices, rows),
            update.data_ptr(),
            *update.shape,
            row_step,
            column_step,
            *job.origin._replace(offset=offset),
            *job.move,
        )
        library.run("move_slab", _SLAB_RECORD, [record], weight.device)
        del update  # The next slab takes its memory, which is still in the cache.


def _multiply(a: Tensor, b: Tensor, out: Tensor) -> None:
    """A batched product with fp32 sums and output."""
    if a.dtype is torch.float32 or a.is_cpu:  # Only a GPU multiplies bf16 into fp32; widening is exact.
        torch.bmm(a.float(), b.float(), out=out)
    else:
        torch.bmm(a, b, out_dtype=torch.float32, out=out)


def _input_dtype(matrices: Tensor) -> torch.dtype:
    """Products take bf16 inputs only beside bf16 matrices. fp16 is no substitute: gradients leave its range."""
    is_bfloat16 = matrices.dtype is torch.bfloat16
    return torch.bfloat16 if is_bfloat16 and _multiplies_bfloat16(matrices.device) else torch.float32


@functools.cache
def _multiplies_bfloat16(device: torch.device) -> bool:
    """A T4 does not. The emulation on a CPU plays a GPU that does."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


def _stacked(matrices: Tensor) -> Tensor:
    return matrices.detach() if matrices.ndim == 3 else matrices.detach().unsqueeze(0)


def _is_dense(matrices: Tensor) -> bool:
    """Whether cuBLAS is sure to read them where they are."""
    return matrices.is_contiguous() or matrices.mT.is_contiguous()


def _slab_size(tensors: Sequence[Tensor]) -> int:
    """As many fp32 elements as take an eighth of the largest tensor's memory."""
    return max(_SMALLEST_SLAB, max(tensor.nbytes for tensor in tensors) // 8 // 4)


def _slabs(shape: torch.Size, size: int) -> Iterator[tuple[slice, slice]]:
    """Runs of whole matrices, or of one matrix's rows, of at most `size` elements or one row."""
    stack, height, width = shape
    rows = max(1, size // max(1, width))
    if rows < height and rows > 128:
        rows -= rows % 128  # Whole tiles for cuBLAS, at aligned addresses.
    matrices = max(1, rows // max(1, height))
    for matrix in range(0, stack, matrices):
        for row in range(0, height, rows):
            yield slice(matrix, matrix + matrices), slice(row, row + rows)


def _slab_words(tensor: Tensor | None, matrices: slice, rows: slice) -> tuple[int, ...]:
    if tensor is None:
        return (0,) * 5
    strides = tensor.stride()
    skip = (matrices.start * strides[0] + rows.start * strides[1]) * tensor.element_size()
    return tensor.data_ptr() + skip, DTYPE_CODES[tensor.dtype], *strides
