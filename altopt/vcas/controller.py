"""Following the variance curves of a model's draws from the norms that its backward passes compute anyway.

Time is counted in backward passes. The curves of a measured pass are averaged over the processes at its end, and read
at the end of the next one. So the host does not wait for them, ranks agree, and a resumed run repeats.
"""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from altopt._compat import never_traced, queue_for_end_of_backward
from altopt.optim.backward_pass import call_when_backward_ends
from altopt.optim.options import check_integer
from altopt.vcas import curves
from altopt.vcas.download import start_download
from altopt.vcas.peers import is_distributed
from altopt.vcas.saved_state import FORMAT_VERSION

_SMOOTHING = 0.7
_PAUSES = (2, 1, 3, 2, 4, 1, 2)
"""Passes from one reading to the next measurement. They vary, or batches that take turns would hide from it."""
_LONGER_PAUSE = 28  # Where sampling does not pay, measuring is all that it costs.


class Reader(NamedTuple):
    """Weak references to the methods of a controller's scheme. Pickles of release 0.1.0 name this class."""

    follow: Callable[[], Any]
    """That method takes up new curves, and says whether sampling pays anywhere."""
    place: Callable[[], Any]
    """That one returns the curves' device, and the function that adds them up over the processes."""


class Controller:
    def __init__(self, blocks: int, layers: int) -> None:
        self.table = torch.zeros(blocks + layers, curves.COLUMNS, dtype=torch.float32, device="cpu")
        """The smoothed curves, with a row for each block's samples and then one for each layer's token rows."""
        self._blocks, self._wait, self._readings = blocks, 0, 0
        self._sent: Callable[[], Tensor] | None = None
        self._draws: list[tuple[int, Tensor, float, int]] = []
        self._pass_is_running: Callable[[], bool] = bool
        self._last_block, self._is_watching = blocks, False

    def report_to(self, follow: Callable[[], bool], place: Callable[[], Any]) -> None:
        self._reader = Reader(weakref.WeakMethod(follow), weakref.WeakMethod(place))

    @property
    def measures(self) -> bool:
        return self._wait == 0 and self._sent is None

    def needs_a_hook(self, block: int) -> bool:
        """Each block asks as it runs. One hook serves a forward pass, unless missing a pass would part the ranks."""
        self._is_watching &= block > self._last_block
        self._last_block = block
        return not self._is_watching

    def watch(self, hidden: Tensor) -> None:
        if hidden.requires_grad:
            self._is_watching = not is_distributed()
            hidden.register_hook(self._join_pass)

    def add_samples(self, block: int, norms: Tensor, tokens: int) -> None:
        """A batch of one says nothing of how samples differ."""
        self._join_pass()
        if len(norms) > 1:
            self._draws.append((block, norms, len(norms), tokens))

    def add_rows(self, layer: int, scores: Tensor, rows: float, tokens: int) -> None:
        self._join_pass()
        self._draws.append((self._blocks + layer, scores, rows, tokens))

    def state_dict(self) -> dict[str, Any]:
        sent = self._sent and self._sent()
        return {"table": self.table.clone(), "wait": self._wait, "readings": self._readings, "sent": sent}

    def load_state_dict(self, state: Any, version: int) -> None:
        """A damaged state is refused before anything changes."""
        if not isinstance(state, Mapping) or state.keys() != {"table", "wait", "readings", "sent"}:
            raise ValueError("the saved controller of the scheme is damaged")
        for table in [state["table"]] + [state["sent"]] * (state["sent"] is not None):
            fits = isinstance(table, Tensor) and (table.shape, table.dtype) == (self.table.shape, self.table.dtype)
            if not fits or not table.isfinite().all() or table.min() < 0:
                raise ValueError("the saved curves of the scheme are damaged, or are those of another model")
        for key in ("wait", "readings"):
            check_integer(f"the saved {key} of the scheme", state[key], 0)
        self._wait, self._readings = state["wait"], state["readings"]
        self._take_curves(state["table"], state["sent"], version)

    def __getstate__(self) -> dict[str, Any]:
        stored = {"_sent": self._sent and self._sent(), "format_version": FORMAT_VERSION}
        return vars(self) | {"_pass_is_running": bool, "_draws": [], "_reader": None} | stored

    def __setstate__(self, state: dict[str, Any]) -> None:
        version = state.pop("format_version", 2)  # Release 0.1.0 named none.
        vars(self).update(state)
        self._take_curves(state["table"], state["_sent"], version)

    def _take_curves(self, table: Tensor, sent: Tensor | None, version: int) -> None:
        def converted(stored: Tensor) -> Tensor:
            own = stored.to("cpu", copy=True)
            return curves.from_shares_of_all(own) if version == 2 else own

        self.table, self._sent = converted(table), None if sent is None else start_download(converted(sent))

    @never_traced
    def _join_pass(self, _: Any = None) -> None:
        if not self._pass_is_running():
            # Queued a second time, it runs after DDP has waited for its own messages, which a hook may send late.
            last_of_all = functools.partial(queue_for_end_of_backward, self._end_pass)
            self._draws, self._pass_is_running = [], call_when_backward_ends(last_of_all)

    @never_traced
    @torch.no_grad()
    def _end_pass(self) -> None:
        follow, place = (method() for method in self._reader)
        if follow is None:  # The model was freed before its backward pass.
            return
        if self._sent is not None:
            self._read(self._sent(), follow)
        elif self._wait:
            self._wait -= 1
        else:
            self._send(*place())
        self._draws, self._is_watching = [], False

    def _send(self, device: torch.device, add_up: Callable[[Tensor], int]) -> None:
        table, alike = torch.zeros_like(self.table, device=device), dict[Any, list[Any]]()
        for draw in self._draws:
            alike.setdefault((draw[1].shape, draw[1].device), []).append(draw)
        for (_, home), draws in alike.items():
            rows, scores, *sizes = zip(*draws, strict=True)
            found = curves.curves_of(torch.stack(scores), *_uploaded(sizes, home)).to(device)
            table.index_put_((_uploaded(rows, device).long(),), found, accumulate=True)
        add_up(table)
        self._sent = start_download(table)

    def _read(self, sent: Tensor, follow: Callable[[], bool]) -> None:
        self._sent, self._wait = None, _PAUSES[self._readings % len(_PAUSES)]
        if sent[:, curves.COUNT].any():
            means = (sent / sent[:, curves.COUNT, None]).nan_to_num(torch.nan, torch.nan)
            smoothed = torch.where(self.table[:, curves.COUNT, None] > 0, means.lerp(self.table, _SMOOTHING), means)
            self.table = torch.where(means.isfinite().all(dim=1, keepdim=True), smoothed, self.table)
            self._wait += 0 if follow() else _LONGER_PAUSE
        self._readings += 1


def _uploaded(numbers: Any, device: torch.device) -> Tensor:
    tensor = torch.tensor(numbers, dtype=torch.float32, device="cpu")
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
