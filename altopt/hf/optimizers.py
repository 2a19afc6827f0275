"""altopt's optimizers for the Trainer's `optimizer_cls_and_kwargs`."""

from typing import Any

from torch import nn
from torch.optim import Optimizer
from transformers import Trainer, TrainingArguments

from altopt.hf.choice import chosen, refuse_the_trainers_options
from altopt.hf.groups import built_for_a_trainer
from altopt.optim.options import check_choice
from altopt.recipes import METHODS, Placement

_CALLBACKS = {
    "low_rank_backward": "give the Trainer callbacks=[altopt.hf.LowRankBackward()]",
    "step_in_backward": "give the Trainer callbacks=[altopt.hf.StepInBackward()]",
    "fused_head": "call altopt.fuse_head(model)",
    "method": "pass that name first",
}


def optimizer(name: str, args: TrainingArguments, **options: Any) -> tuple[type, dict[str, Any]]:
    """The value for `Trainer(optimizer_cls_and_kwargs=...)`. Its defaults are the classes', not `prepare`'s.

    The rate, betas, epsilon and decay come from `args`. Norms and biases do not decay. Embeddings keep fp32 moments,
    unless `embeddings` says otherwise. `lr` is the rate of the projected or orthogonalised weights alone.

    Args:
        name: One of `altopt.prepare`'s methods, such as "galore_adamw_8bit".
        options: Further arguments of that optimizer, and of the function that makes its groups.
    """
    if isinstance(name, str) and name.removesuffix("_layerwise") in METHODS.keys() - {name}:
        raise ValueError(f"for {name!r}, leave out '_layerwise' and {_CALLBACKS['step_in_backward']}")
    check_choice("name", name, tuple(METHODS))
    if not isinstance(args, TrainingArguments):
        raise TypeError(f"args must be the Trainer's TrainingArguments, not {type(args).__name__}")
    for option in _CALLBACKS.keys() & options.keys():
        raise TypeError(f"{name!r} has no option {option!r}; {_CALLBACKS[option]}")
    chosen(name, options, args)
    refuse_the_trainers_options(args)
    return _Factory, {"name": name, "args": args, **options}


class _Factory:
    """The Trainer shows the model only to what is not an `Optimizer` subclass, and calls that as `cls()(model)`."""

    def __call__(self, model: nn.Module, *, name: str, args: TrainingArguments, **options: Any) -> Optimizer:
        decaying = set(Trainer.get_decay_parameter_names(None, model))
        # The Trainer knows norms by their names, and misses a vector that is called something else.
        spared = [param for key, param in model.named_parameters() if key not in decaying or param.ndim < 2]
        placements = {param: Placement({"weight_decay": 0.0}) for param in spared}
        return built_for_a_trainer(chosen(name, options, args), model, args, placements)
