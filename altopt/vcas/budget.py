"""The variance that an adaptive scheme may add to the batch in hand."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from altopt.models.rows import live_rows
from altopt.optim.backward_pass import call_when_backward_ends
from altopt.vcas.selection import Selection


class Thinning:
    """A backward pass drops samples once, at the first block that it reaches, or it would spend its budget again."""

    def __init__(self) -> None:
        self._pass_is_running: Callable[[], bool] = bool
        self.selection: Selection | None = None
        """What this pass has drawn."""

    def is_first_to_ask(self) -> bool:
        if self._pass_is_running():
            return False
        self.selection, self._pass_is_running = None, call_when_backward_ends(self._forget)
        return True

    def survivors(self, grad: Tensor, backend: str) -> tuple[Selection, Tensor] | None:
        """Every sample that has a gradient at a later block, if those are few and known without a wait.

        A dropped sample has one again where the loss also reads this block, or where a block above mixes its samples.
        """
        if not grad.is_cpu:
            drawn = self.selection
            return (drawn, drawn.gather(grad)) if drawn and drawn.has_scattered(grad) else None
        values, chosen, _ = live_rows(grad.flatten(1), grad.shape[-1], backend)
        if chosen is None or not len(chosen):
            return None
        return Selection(chosen, len(grad)), values.view(len(chosen), *grad.shape[1:])

    def _forget(self) -> None:
        self.selection = None


class Budget(NamedTuple):
    """Under one, ratios are shares of what has a gradient, and a draw keeps more wherever its variance asks for it."""

    act_var_tau: float
    w_var_tau: float
    keep: float
    """The block's ratio of samples."""
    thinning: Thinning
