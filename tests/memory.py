"""Counting the memory that torch's operations hold."""

import gc
import itertools
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class PeakOfNewTensors(TorchDispatchMode):
    """`bytes` is the most that was alive at once, of what was allocated inside."""

    def __init__(self):
        super().__init__()
        self.bytes = self._alive = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        for address, storage in _storages(result).items():
            if address not in given:
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    def _count(self, size):
        self._alive += size
        self.bytes = max(self.bytes, self._alive)


def allocator_peak(work):
    """The most bytes that torch's CPU allocator had handed out at once. It does not see older blocks freed."""
    gc.disable()  # But it would see those of an earlier call, whenever the collector came to them.
    try:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            work()
    finally:
        gc.enable()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def _storages(values):
    storages = (value.untyped_storage() for value in tree_leaves(values) if isinstance(value, torch.Tensor))
    return {storage.data_ptr(): storage for storage in storages if storage.device.type != "meta"}
