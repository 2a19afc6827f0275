"""Finding out when the user's `backward()` ends."""

import weakref
from collections.abc import Callable
from typing import Any

from altopt import _compat


def call_when_backward_ends(callback: Callable[[], None]) -> Callable[[], bool]:
    """Call from inside a backward pass. Returns a test of whether that pass still runs: one that raised does not."""
    watch = _Watch(callback)
    watch.queue()
    only_autograd_holds_it = weakref.ref(watch)
    return lambda: only_autograd_holds_it() is not None


class _Watch:
    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def queue(self) -> None:
        _compat.queue_for_end_of_backward(self._at_end)

    def _at_end(self) -> None:
        # Reentrant checkpointing runs inner passes from a node of the outer one; carry on from the node after it.
        outer_node = _compat.running_node()
        successors = [node for node, _ in outer_node.next_functions if node is not None] if outer_node else []
        if successors:
            self._hook = successors[0].register_prehook(self._in_outer_pass)
        else:
            self._callback()

    def _in_outer_pass(self, _: Any) -> None:
        self._hook.remove()
        self.queue()
