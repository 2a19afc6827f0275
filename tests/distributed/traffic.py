"""Counting what altopt keeps on a process, and what it sends."""

import collections
import contextlib
import sys
from unittest import mock

import torch
import torch.distributed as dist

from altopt.low_rank.gradient import projection_of
from altopt.low_rank.handle import handles_in


def own_bytes(model, optimizer):
    """Those of the projected weights' state, projected gradients and gathered bases. Shared memory counts once."""
    tensors = []
    for weight in (weight for handle in handles_in(model) for weight in handle._weights):
        tensors += [*optimizer.state[weight.param].values(), weight.partial, *(weight.near or {}).values()]
        if projection := projection_of(weight.param.grad):
            tensors += [projection.values, *projection.bases.values()]
    storages = (each.untyped_storage() for each in tensors if torch.is_tensor(each))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@contextlib.contextmanager
def bytes_sent():
    """Yields a counter of the bytes that this process sends in altopt's own collectives, over rings, by their kind."""
    sent = collections.Counter()

    def counting(name, function):
        def call(first, *arguments, group=None, **keywords):
            if sys._getframe(1).f_globals["__name__"].startswith("altopt"):
                world = dist.get_world_size(group)
                piece = {"all_gather": lambda: first[0].nbytes, "reduce_scatter": lambda: first.nbytes}
                sent[name] += (world - 1) * piece.get(name, lambda: 2 * first.nbytes / world)()
            return function(first, *arguments, group=group, **keywords)

        return call

    with contextlib.ExitStack() as stack:
        for name in ("all_gather", "reduce_scatter", "all_reduce") if dist.is_initialized() else ():
            stack.enter_context(mock.patch.object(dist, name, counting(name, getattr(dist, name))))
        yield sent
