"""Counting the bytes of fake tensors, as they are made and freed."""

import os
import weakref
from typing import Any

import torch
from torch import Tensor

from altopt import _compat
from altopt.low_rank.gradient import LowRankGradient
from altopt.narrow.tensor import NarrowWeight

_MOST_OPERATIONS = 20_000
"""The first set-up's passes may take this many, at a few thousand a second. The others take about as many as it."""


class TooManyOperationsError(Exception):
    """The model's code repeats itself for each token or each expert."""


class Counter(_compat.TorchDispatchMode):
    """It follows the bytes of all tensors that it is shown, and of all that are made while it is on."""

    def __init__(self, tokens: int, vocabulary: int, is_limited: bool) -> None:
        super().__init__()
        self.alive = self.peak = self.logits = self.logits_peak = self.freed_in_heap = self.operations = 0
        self._logits_size, self._vocabulary, self._is_limited = tokens * vocabulary, vocabulary, is_limited
        # glibc keeps smaller ones in a heap, where a forward pass's temporaries leave holes between the graph's nodes.
        self._largest_in_heap = int(os.environ.get("MALLOC_MMAP_THRESHOLD_") or 32 << 20)
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if NarrowWeight in types:  # It is the operations that this turns into which allocate.
            return NotImplemented
        self.operations += func.namespace == "aten"
        if self._is_limited and self.operations > _MOST_OPERATIONS:
            raise TooManyOperationsError("its code loops in Python, for too long; a shorter --length may do")
        if func is _compat.GROUPED_PRODUCT and args[0].dtype is torch.float32:  # Only its fake insists on bf16.
            result = func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **(kwargs or {})).float()
        else:
            result = func(*args, **(kwargs or {}))
        for tensor in _compat.tree_flatten(result)[0]:
            if isinstance(tensor, Tensor) and not isinstance(tensor, LowRankGradient):
                self.add(tensor, tensor.numel() == self._logits_size and tensor.shape[-1] == self._vocabulary)
        return result

    def add(self, tensor: Tensor, is_logits: bool = False) -> None:
        if (storage := tensor.untyped_storage()) not in self._seen:
            self._seen.add(storage)
            self._count(size := storage.nbytes(), is_logits)
            weakref.finalize(storage, self._free, size, is_logits)

    def hold_logits(self, more: int) -> None:
        """Count bytes that no traced tensor has."""
        self._count(more, is_logits=True)

    def _free(self, size: int, is_logits: bool) -> None:
        self.freed_in_heap += size * (size < self._largest_in_heap)
        self._count(-size, is_logits)

    def _count(self, size: int, is_logits: bool) -> None:
        self.alive, self.logits = self.alive + size, self.logits + size * is_logits
        self.peak, self.logits_peak = max(self.peak, self.alive), max(self.logits_peak, self.logits)
