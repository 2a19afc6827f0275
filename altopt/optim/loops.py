"""What a training library that is calling us does around each step. None of them tells the optimizer."""

from typing import Any, NamedTuple

from altopt._compat import calling_objects


class Loop(NamedTuple):
    accumulation_steps: int
    clipping: float | None
    scaler: Any
    callback: str
    """The name of altopt's callback, which sets it all up."""


def lightning_loop(trainer: Any) -> Loop:
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return Loop(trainer.accumulate_grad_batches, trainer.gradient_clip_val, scaler, "altopt.lightning.StepInBackward")


def hugging_face_loop(args: Any, optimizer: Any) -> Loop:
    scaler = getattr(optimizer, "scaler", None)
    return Loop(args.gradient_accumulation_steps, args.max_grad_norm, scaler, "altopt.hf.StepInBackward")


def running_loop() -> Loop | None:
    """That of a Lightning or Hugging Face `Trainer` that is training, further up the stack."""
    for caller in calling_objects():
        homes = {each.__module__.partition(".")[0] for each in type(caller).__mro__ if each.__name__ == "Trainer"}
        if homes & {"lightning", "pytorch_lightning"}:
            return lightning_loop(caller)
        if "transformers" in homes and getattr(caller, "is_in_train", False):
            return hugging_face_loop(caller.args, caller.optimizer)
    return None
