"""Finding the tensors of a step that lie in the same memory, as tied adapters do."""

from collections.abc import Sequence

import torch
from torch import Tensor

FLAT_MEMORY = ("cpu", "cuda")


def sharing_memory(tensors: Sequence[Tensor], names: Sequence[str], weights: int) -> dict[int, int]:
    """For each tensor that may overlap another, by index, a number that all those in that memory have.

    Only the first `weights` may. The others are state, which a kernel writes while it reads the rest.
    """
    spans = sorted((*_place(tensor), _extent(tensor), index) for index, tensor in enumerate(tensors) if tensor.numel())
    shared, first, reach = {}, 0, ("", 0)
    for space, start, extent, index in spans:
        if (space, start) >= reach:
            first = index
        elif max(first, index) >= weights:
            raise ValueError(f"{names[first]} and {names[index]} share memory; clone one of them")
        else:
            shared[first] = shared[index] = first
        reach = max(reach, (space, start + extent))
    return shared


def have_an_element_in_common(first: Tensor, second: Tensor) -> bool:
    """Slices of a matrix's columns, for one, are interleaved in memory and have none."""

    def addresses(tensor: Tensor) -> Tensor:
        every = torch.arange(0, _extent(tensor), tensor.itemsize, device="cpu") + _place(tensor)[1]
        return every.as_strided(tensor.shape, tensor.stride())

    if not sharing_memory([first, second], (), 2):
        return False
    return first.dtype is not second.dtype or bool(torch.isin(addresses(first), addresses(second)).any())


def _place(tensor: Tensor) -> tuple[str, int]:
    """An address space, and an address in it. On Apple's GPUs `data_ptr()` is a handle, so a storage is a space."""
    if tensor.device.type in FLAT_MEMORY:
        return str(tensor.device), tensor.data_ptr()
    return f"{tensor.device} {tensor.untyped_storage().data_ptr()}", int(tensor.storage_offset()) * tensor.itemsize


def _extent(tensor: Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize
