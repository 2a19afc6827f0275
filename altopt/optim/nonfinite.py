"""Warning of gradient entries that a kernel skipped, without ever waiting for the device."""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from altopt._warnings import warn
from altopt.optim.slots import Slot

_MOST_NAMES = 5


class SkipWatch:
    def __init__(self) -> None:
        self._pending: deque[tuple[Tensor, Sequence[Slot], torch.Event | None]] = deque()

    def add(self, skipped: Tensor, slots: Sequence[Slot]) -> None:
        """`skipped` has one flag for each slot. Any sequence but a list is kept as it is, so must hold no gradient."""
        if skipped.device.type == "cpu":
            self._pending.append((skipped, slots, None))
            return
        on_host = skipped.to("cpu", non_blocking=True)
        arrived = torch.Event(skipped.device)
        arrived.record(torch.accelerator.current_stream(skipped.device))
        # These outlive the step, and must not keep its gradients alive.
        kept = [Slot(slot.param, None, *slot[2:]) for slot in slots] if isinstance(slots, list) else slots
        self._pending.append((on_host, kept, arrived))

    def report(self) -> None:
        """Warn of all flags that have reached the host."""
        names: dict[str, None] = {}
        while self._pending and ((arrived := self._pending[0][2]) is None or arrived.query()):
            skipped, slots, _ = self._pending.popleft()
            flags = skipped.tolist()
            if any(flags):
                names.update((slot.name, None) for slot, flag in zip(slots, flags, strict=True) if flag)
        if names:
            more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
            shown = ", ".join(list(names)[:_MOST_NAMES])
            warn(f"the gradient of {shown}{more} has entries that are not finite or too large; they were skipped")
