"""What a training library that is calling us does around each step. None of them tells the optimizer."""

from typing import Any, NamedTuple

from altopt._compat import calling_objects


class Loop(NamedTuple):
    accumulation_steps: int
    clipping: float | None
    scaler: Any
    advice: str
    """How to set `step_in_backward` up for this loop."""


def lightning_loop(trainer: Any) -> Loop:
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    advice = "give the trainer the callback altopt.lightning.StepInBackward()"
    return Loop(trainer.accumulate_grad_batches, trainer.gradient_clip_val, scaler, advice)


def hugging_face_loop(args: Any, optimizer: Any) -> Loop:
    scaler = getattr(optimizer, "scaler", None)
    advice = "give the trainer the callback altopt.hf.StepInBackward()"
    return Loop(args.gradient_accumulation_steps, args.max_grad_norm, scaler, advice)


def running_loop() -> Loop | None:
    """The loop of a Lightning or Hugging Face `Trainer` that is training further up the stack, or of Accelerate."""
    for caller in (callers := calling_objects()):
        homes = {each.__module__.partition(".")[0] for each in type(caller).__mro__ if each.__name__ == "Trainer"}
        if homes & {"lightning", "pytorch_lightning"}:
            return lightning_loop(caller)
        if "transformers" in homes and getattr(caller, "is_in_train", False):
            return hugging_face_loop(caller.args, caller.optimizer)
    for caller in (each for each in callers if type(each).__name__ in ("Accelerator", "AcceleratedOptimizer")):
        return Loop(caller.gradient_state.num_steps, None, caller.scaler, "pass it Accelerate's number")
    return None
