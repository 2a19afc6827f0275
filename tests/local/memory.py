"""Measuring the activations that autograd keeps for a backward pass."""

import collections

import torch


def peak_saved_bytes(function, *args):
    """The most bytes of saved tensors, other than weights, that are alive at once. A storage counts once."""
    holders, peak = collections.Counter(), 0

    class Saved:
        def __init__(self, tensor):
            nonlocal peak
            is_weight = any(isinstance(each, torch.nn.Parameter) for each in (tensor, tensor._base))
            storage = tensor.untyped_storage()
            self.tensor, self.key = tensor.detach(), (storage.data_ptr(), 0 if is_weight else storage.nbytes())
            holders[self.key] += 1
            peak = max(peak, sum(size for _, size in +holders))

        def __del__(self):
            holders[self.key] -= 1

    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
        function(*args)
    return peak
