"""Stepping during backward, for as long as a `Trainer` trains."""

from typing import Any

from transformers import TrainerCallback

from altopt.optim.in_backward import BackwardStepper, step_in_backward_of_a_trainer
from altopt.optim.loops import hugging_face_loop


class StepInBackward(TrainerCallback):
    """Update each weight as its gradient arrives, and free that gradient. It needs `max_grad_norm=0`, and not fp16."""

    def __init__(self) -> None:
        self._handle: BackwardStepper | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, *, optimizer: Any, **_: Any) -> None:
        # Only now are the parameters sharded, and the optimizer wrapped together with its GradScaler.
        self._handle = step_in_backward_of_a_trainer(optimizer, hugging_face_loop(args, optimizer))

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.remove()

    def remove(self) -> None:
        """Needed only after `train()` has raised: the Trainer tells callbacks nothing of that."""
        if self._handle:
            self._handle.remove()
        self._handle = None
