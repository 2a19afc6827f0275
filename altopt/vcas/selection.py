"""The samples that one draw kept, and moving tensors between the whole batch and them."""

import weakref

import torch
from torch import Tensor

from altopt._compat import version_of


class Selection:
    """`chosen` names distinct samples of a batch of `size`. A tensor's first axis may hold several rows for each."""

    def __init__(self, chosen: Tensor, size: int, drawn: Tensor | None = None) -> None:
        self.chosen, self.size, self.kept = chosen, size, len(chosen)
        # The fraction of the slots in use, where only the device knows it. The others have a gradient of zero.
        self.survivors = None if drawn is None else (drawn, self.kept)
        self._rows = {(1, chosen.device): chosen}
        self._scattered: list[tuple[weakref.ref[Tensor], int]] = []

    def rows(self, total: int, device: torch.device) -> Tensor:
        """Which of `total` rows, laid out sample by sample, belong to the kept ones."""
        each = total // self.size
        if (key := (each, device)) not in self._rows:
            within = torch.arange(each, device=device)
            self._rows[key] = within.add(self.chosen.to(device)[:, None], alpha=each).flatten()
        return self._rows[key]

    def gather(self, tensor: Tensor) -> Tensor:
        """The kept part, in the same memory order and still broadcast where it was: attention kernels need both."""
        total, strides = tensor.shape[0], tensor.stride()
        if tensor.is_contiguous():
            return tensor.index_select(0, self.rows(total, tensor.device))
        height = total // self.size * self.kept
        if strides[0] == 0:
            return tensor[:height]
        order = [0, *sorted(range(1, tensor.dim()), key=lambda axis: -strides[axis])]
        stored = tensor[tuple(slice(None if stride else 1) for stride in strides)] if 0 in strides else tensor
        kept = stored.permute(order).index_select(0, self.rows(total, tensor.device))
        return kept.permute([order.index(axis) for axis in range(len(order))]).expand(height, *tensor.shape[1:])

    def scatter(self, kept: Tensor) -> Tensor:
        """The whole batch, with zeros for the dropped samples."""
        total = kept.shape[0] // self.kept * self.size
        whole = kept.new_zeros(total, *kept.shape[1:]).index_copy_(0, self.rows(total, kept.device), kept)
        self._scattered.append((weakref.ref(whole), version_of(whole)))
        return whole

    def has_scattered(self, grad: Tensor) -> bool:
        """Whether `grad` is a batch as `scatter` left it. That tells where its zeros are, without reading it."""
        wholes = ((each(), version) for each, version in self._scattered)
        untouched = (whole for whole, version in wholes if whole is not None and version_of(whole) == version)
        return len(grad) == self.size and any(_place(whole) == _place(grad) for whole in untouched)


def _place(tensor: Tensor) -> tuple[object, ...]:
    """A view of the same shape, as autograd makes on the way, has the same."""
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()
