"""The low-rank backward pass, for as long as a `Trainer` trains."""

from typing import Any

from transformers import TrainerCallback

from altopt.low_rank.handle import LowRankHandle, handles_in, low_rank_backward


class LowRankBackward(TrainerCallback):
    """Compute only the projected gradients. The Trainer's optimizer must be one of altopt's GaLore optimizers."""

    def __init__(self) -> None:
        self._handle: LowRankHandle | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, *, model: Any, optimizer: Any, **_: Any) -> None:
        for handle in handles_in(model):  # Of a run that was interrupted, or that ran out of memory.
            handle.remove()
        self._handle = low_rank_backward(model, optimizer)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.remove()

    def remove(self) -> None:
        """Needed only after `train()` has raised: the Trainer tells callbacks nothing of that."""
        if self._handle:
            self._handle.remove()
        self._handle = None
