"""Products for tokens that are sorted by their expert. `ends` has the row after each expert's last, as int32."""

import itertools

import torch
from torch import Tensor
from torch.nn import functional


def runs_of(ends: Tensor) -> dict[int, slice]:
    """The rows of each expert that has some. This waits for the device."""
    pairs = enumerate(itertools.pairwise([0, *ends.tolist()]))
    return {expert: slice(start, stop) for expert, (start, stop) in pairs if stop > start}


def times_own_matrix(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Each row times its expert's matrix."""
    if _torch_takes(rows := rows.contiguous(), matrices):
        return functional.grouped_mm(rows, matrices, offs=ends)
    result = rows.new_zeros(len(rows), matrices.shape[2])
    for expert, run in runs_of(ends).items():
        torch.mm(rows[run], matrices[expert], out=result[run])
    return result


def summed_by_expert(down: Tensor, across: Tensor, ends: Tensor) -> Tensor:
    """For each expert, `downᵀ · across` over its own rows."""
    if _torch_takes(down := down.contiguous(), across := across.contiguous()):
        return functional.grouped_mm(down.t(), across, offs=ends)
    result = down.new_zeros(len(ends), down.shape[1], across.shape[1])
    for expert, run in runs_of(ends).items():
        torch.mm(down[run].t(), across[run], out=result[expert])
    return result


def _torch_takes(*operands: Tensor) -> bool:
    """torch's grouped product needs rows that start at multiples of 16 bytes, and of a GPU at least Ampere."""
    device = operands[0].device
    has_it = device.type == "cpu" or (device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0))
    is_dense = all(each.is_contiguous() or each.mT.is_contiguous() for each in operands)
    sizes = [size * each.itemsize for each in operands for size in each.shape[1:]]
    return has_it and is_dense and len(operands[0]) > 0 and not any(size % 16 for size in sizes)
