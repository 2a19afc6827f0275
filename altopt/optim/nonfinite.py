"""Warning of gradient entries that a kernel skipped, without ever waiting for the device."""

import itertools
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from altopt._warnings import warn

_MOST_NAMES = 5


class SkipWatch:
    def __init__(self) -> None:
        self._pending: deque[tuple[Tensor, Sequence[str], set[str], torch.Event | None]] = deque()

    def add(self, flags: Tensor, names: Sequence[str], resting: set[str]) -> None:
        """Start to copy a run's flags to the host. Each is about one of `names`, and is ignored if that one rests."""
        arrived = None
        if not flags.is_cpu:
            device, flags, arrived = flags.device, flags.to("cpu", non_blocking=True), torch.Event(flags.device)
            arrived.record(torch.accelerator.current_stream(device))
        self._pending.append((flags, names, resting, arrived))

    def report(self) -> None:
        """Warn of all the flags that have reached the host."""
        flagged: dict[str, None] = {}
        while self._pending and ((arrived := self._pending[0][3]) is None or arrived.query()):
            flags, names, resting, _ = self._pending.popleft()
            flagged |= {name: None for name in itertools.compress(names, flags.tolist()) if name not in resting}
        if flagged:
            more = f" and {len(flagged) - _MOST_NAMES} more" if len(flagged) > _MOST_NAMES else ""
            shown = ", ".join(list(flagged)[:_MOST_NAMES])
            warn(f"the gradient of {shown}{more} has entries that are not finite or too large; they were skipped")
