"""Finding the tensors of a step that lie in the same memory, as tied adapters do."""

from collections.abc import Sequence

from torch import Tensor


def sharing_memory(tensors: Sequence[Tensor], names: Sequence[str], weights: int) -> dict[int, int]:
    """For each tensor that may overlap another, by index, a number that all those in that memory have.

    Only the first `weights` may. The others are state, which a kernel writes while it reads the rest.
    """
    spans = sorted(
        (str(tensor.device), tensor.data_ptr(), _extent(tensor), index)
        for index, tensor in enumerate(tensors)
        if tensor.numel()
    )
    shared, first, reach = {}, 0, ("", 0)
    for device, start, extent, index in spans:
        if (device, start) >= reach:
            first = index
        elif max(first, index) >= weights:
            raise ValueError(f"{names[first]} and {names[index]} share memory; clone one of them")
        else:
            shared[first] = shared[index] = first
        reach = max(reach, (device, start + extent))
    return shared


def _extent(tensor: Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize
