"""Warning of gradient entries that a kernel skipped, without ever waiting for the device."""

import itertools
from collections import deque
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from altopt._warnings import warn
from altopt.optim.slots import Slot

_MOST_NAMES = 5

Owners = Sequence[Slot | str]
"""For each flag, its parameter or that one's name."""


class SkipWatch:
    def __init__(self) -> None:
        self.added: list[tuple[Tensor, Owners]] = []
        """Since the last report."""
        self._pending: deque[tuple[Tensor, Owners, torch.Event | None]] = deque()

    def add(self, skipped: Tensor, owners: Owners) -> None:
        self.added.append((skipped, owners))

    @staticmethod
    def names(owners: Iterable[Slot | str]) -> list[str]:
        return [owner if isinstance(owner, str) else owner.name for owner in owners]

    def report(self) -> None:
        """Send for the new flags, and warn of all that have reached the host."""
        added, self.added = self.added, []
        self._pending.extend(itertools.starmap(_sent_for, added))
        names: dict[str, None] = {}
        while self._pending and ((arrived := self._pending[0][2]) is None or arrived.query()):
            skipped, owners, _ = self._pending.popleft()
            names |= dict.fromkeys(self.names(itertools.compress(owners, skipped.tolist())))
        if names:
            more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
            shown = ", ".join(list(names)[:_MOST_NAMES])
            warn(f"the gradient of {shown}{more} has entries that are not finite or too large; they were skipped")


def _sent_for(skipped: Tensor, owners: Owners) -> tuple[Tensor, Owners, torch.Event | None]:
    if skipped.is_cpu:
        return skipped, owners, None
    on_host = skipped.to("cpu", non_blocking=True)
    arrived = torch.Event(skipped.device)
    arrived.record(torch.accelerator.current_stream(skipped.device))
    # These outlive the step, and must not keep its gradients alive.
    return on_host, [owner if isinstance(owner, str) else owner._replace(grad=None) for owner in owners], arrived
