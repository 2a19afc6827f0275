"""The processes over which a scheme averages what it measures."""

import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from altopt._compat import is_joining, running_ddp


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


class Peers:
    def __init__(self) -> None:
        self._ddp: Callable[[], Any] | None = None
        self._is_alone = False

    def share_this_pass(self) -> bool:
        """Whether the forward pass that is running may count towards an exchange.

        DDP lets ranks differ in their passes under `no_sync`, and in those that go around it. Under `join` they differ
        in any, and a rank that has finished answers only DDP's own messages, so from then on each adapts alone.
        """
        if (ddp := running_ddp()) is None:
            return self._ddp is None or self._ddp() is None
        self._ddp, self._is_alone = weakref.ref(ddp), self._is_alone or is_joining(ddp)
        return ddp.require_backward_grad_sync

    def add_up(self, table: Tensor, group: "dist.ProcessGroup | None") -> int:
        """Replace `table` by its sum over the peers, and return their number."""
        if self._is_alone or not is_distributed():
            return 1
        dist.all_reduce(table, group=group)
        return dist.get_world_size(group)
