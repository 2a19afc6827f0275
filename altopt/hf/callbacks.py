"""Another backward pass, for as long as a `Trainer` trains."""

from typing import Any

from transformers import TrainerCallback

from altopt.low_rank.handle import LowRankHandle, handles_in, low_rank_backward
from altopt.models.stand_in import data_parallel_refusal
from altopt.optim.in_backward import BackwardStepper, step_in_backward_of_a_trainer
from altopt.optim.loops import hugging_face_loop


class _WhileTraining(TrainerCallback):
    """It starts only with training, when the parameters are sharded and the optimizer has its GradScaler."""

    _handle: LowRankHandle | BackwardStepper | None = None

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.remove()

    def remove(self) -> None:
        """Needed only after `train()` has raised: the Trainer tells callbacks nothing of that."""
        if self._handle:
            self._handle.abandon()
        self._handle = None


class LowRankBackward(_WhileTraining):
    """Compute only the projected gradients. The Trainer's optimizer must be one of altopt's GaLore optimizers."""

    def on_train_begin(self, args: Any, state: Any, control: Any, *, model: Any, optimizer: Any, **_: Any) -> None:
        if args.n_gpu > 1:
            raise ValueError(
                f"the Trainer sees {args.n_gpu} GPUs: {data_parallel_refusal('low_rank_backward', args.n_gpu)}"
            )
        for handle in handles_in(model):  # Of a run that was interrupted, or that ran out of memory.
            handle.abandon()
        self._handle = low_rank_backward(model, optimizer)


class StepInBackward(_WhileTraining):
    """Update each weight as its gradient arrives, and free that gradient. It needs `max_grad_norm=0`, and not fp16."""

    def on_train_begin(self, args: Any, state: Any, control: Any, *, optimizer: Any, **_: Any) -> None:
        self._handle = step_in_backward_of_a_trainer(optimizer, hugging_face_loop(args, optimizer))
