"""Making a Trainer build altopt's optimizer where it would build its own.

Both ways in replace `Trainer.get_optimizer_cls_and_kwargs`, which every subclass asks, so that the rest of a subclass's
set-up still runs: its choice of what decays, its rates for single layers, the parameters of its loss.
"""

import contextlib
import functools
import inspect
import logging
from collections.abc import Callable, Iterator
from typing import Any, Self

from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_callback import CallbackHandler

from altopt._warnings import warn
from altopt.galore import AdamW8bit
from altopt.hf.callbacks import LowRankBackward, StepInBackward
from altopt.hf.choice import BACKWARD_PASSES, TRAINER_NAMES, Choice, chosen, chosen_by, name_in
from altopt.hf.optimizers import refuse_the_trainers_options
from altopt.hf.recipes import build
from altopt.models.kinds import unwrapped_model
from altopt.optim.optimizer import RuleOptimizer, unwrapped
from altopt.optim.slots import Group

_log = logging.getLogger("altopt.hf")
_ASK = "get_optimizer_cls_and_kwargs"
_CALLBACKS: dict[str, Callable[[], LowRankBackward | StepInBackward]] = dict(
    zip(BACKWARD_PASSES, (LowRankBackward, StepInBackward), strict=True)
)
Chooser = Callable[[TrainingArguments, nn.Module | None], Choice]


def install() -> "Installation":
    """From now on, the Trainer's names for GaLore and 8-bit AdamW build altopt's optimizers, in every subclass.

    `optim_args` also takes the options of `attach`, and `method=` another of its names. `handle.remove()` undoes it, as
    does leaving `with handle:`. A second call returns the same handle.
    """
    Installation.current = Installation.current or Installation()
    return Installation.current


def attach(trainer: Trainer, name: str, **options: Any) -> Trainer:
    """Make a Trainer of any class train with one of altopt's optimizers, and return it.

    `name` and `options` are those of `altopt.hf.optimizer`, or one of the Trainer's names that `install` covers. The
    options `low_rank_backward=True` and `step_in_backward=True` do what those callbacks do.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"attach takes a transformers Trainer first, not {type(trainer).__name__}")
    if trainer.optimizer is not None:
        raise ValueError("the Trainer has an optimizer already; attach before it trains, and give it no optimizers=")
    refuse_the_trainers_options(trainer.args)
    chosen(name, options, trainer.args)

    def choose(args: TrainingArguments, _: nn.Module | None) -> Choice:
        return chosen(name, options, args)

    def ask(args: TrainingArguments, model: nn.Module | None = None) -> Any:
        return _class_and_keywords(choose, args, trainer.model if model is None else model)

    def with_ours(method: str, *arguments: Any, **keywords: Any) -> Any:
        with _replaced(Trainer, _ASK, staticmethod(ask)):
            return inspect.getattr_static(type(trainer), method).__get__(trainer)(*arguments, **keywords)

    for method in (_ASK, "create_optimizer"):  # A subclass's own may ask the class, not the instance.
        setattr(trainer, method, functools.partial(with_ours, method))
    trainer.optimizer_cls_and_kwargs = None
    trainer.remove_callback(AltoptCallback)
    trainer.add_callback(AltoptCallback(choose))
    return trainer


class Installation:
    """What `install` returns."""

    current: "Installation | None" = None
    has_built = False
    """Whether any Trainer of this process has been given an optimizer."""

    def __init__(self) -> None:
        ask, begin = getattr(Trainer, _ASK), CallbackHandler.on_train_begin

        def ask_by_name(args: TrainingArguments, model: nn.Module | None = None) -> Any:
            if name_in(args) in TRAINER_NAMES:
                return _class_and_keywords(chosen_by, args, model)
            if any(f"{key}=" in (args.optim_args or "").replace(" ", "") for key in ("method", *BACKWARD_PASSES)):
                raise ValueError(
                    f"optim_args={args.optim_args!r} would be ignored under optim={name_in(args)!r}; "
                    f"set optim to one of {', '.join(TRAINER_NAMES)}"
                )
            return ask(args, model)

        def begin_with_ours(handler: Any, args: TrainingArguments, *arguments: Any, **keywords: Any) -> Any:
            if name_in(args) in TRAINER_NAMES and not any(type(each) is AltoptCallback for each in handler.callbacks):
                handler.add_callback(callback := AltoptCallback(chosen_by))
                callback.when_done = functools.partial(_drop, handler, callback)
            return begin(handler, args, *arguments, **keywords)

        self._undo = contextlib.ExitStack()
        self._undo.enter_context(_replaced(Trainer, _ASK, staticmethod(ask_by_name)))
        self._undo.enter_context(_replaced(CallbackHandler, "on_train_begin", begin_with_ours))

    def remove(self) -> None:
        """The Trainer's names mean its own optimizers again. Removing twice is harmless."""
        self._undo.close()
        if Installation.current is self:
            Installation.current = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.remove()


class AltoptCallback(TrainerCallback):
    """Sees that the optimizer arrived, and sets up the backward pass that was chosen with it."""

    def __init__(self, choose: Chooser) -> None:
        self._choose = choose
        self._backward: LowRankBackward | StepInBackward | None = None
        self.when_done: Callable[[], None] = lambda: None

    def on_train_begin(self, args: Any, state: Any, control: Any, *, optimizer: Any, **others: Any) -> None:
        self.remove()
        backward = self._choose(args, None).backward
        if not isinstance(unwrapped(optimizer), RuleOptimizer):
            kind = type(unwrapped(optimizer)).__name__
            warn(f"the Trainer was given or built an optimizer of its own, {kind}, so it does not use altopt's")
        elif backward:
            self._backward = _CALLBACKS[backward]()
            self._backward.on_train_begin(args, state, control, optimizer=optimizer, **others)
            _log.info("%s is on", backward)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.remove()
        self.when_done()

    def remove(self) -> None:
        if self._backward:
            self._backward.remove()
        self._backward = None


def _drop(handler: Any, callback: AltoptCallback) -> None:
    handler.callbacks = [
        each for each in handler.callbacks if each is not callback
    ]  # It is going through the old list.


@contextlib.contextmanager
def _replaced(owner: type, name: str, value: Any) -> Iterator[None]:
    original = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _class_and_keywords(choose: Chooser, args: TrainingArguments, model: nn.Module | None = None) -> tuple[type, Group]:
    choice = choose(args, model)
    if model is not None:
        return _FromGroups, {"lr": args.learning_rate, "choice": choice, "trained": model, "args": args}
    if choice.recipe != "adamw_8bit":
        raise ValueError(f"{choice.recipe!r} finds its layers in the model; pass that to {_ASK}")
    adam = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    Installation.has_built = True
    _log.info("chose AdamW8bit, for groups that the Trainer's subclass makes")
    return AdamW8bit, adam | choice.options


class _FromGroups(Optimizer):
    """Calling it gives the chosen optimizer. The Trainer shows its groups only to an `Optimizer` subclass."""

    def __new__(cls, params: Any, lr: float, *, choice: Choice, trained: nn.Module, args: TrainingArguments) -> Any:
        given, own_keys = list(params), dict[Tensor, Group]()
        for number, group in enumerate(given if given and isinstance(given[0], dict) else [{"params": given}]):
            keys: Group = {} if lr == args.learning_rate else {"lr": lr}
            keys |= {key: value for key, value in group.items() if key != "params"}
            if number == 0 and keys.get("weight_decay") == args.weight_decay:
                del keys["weight_decay"]  # As in `altopt.hf.optimizer`'s groups, so that checkpoints serve both.
            own_keys |= {param: keys for param in group["params"] if param.requires_grad}
        model = unwrapped_model(trained)
        if own_keys.keys() != {param for param in model.parameters() if param.requires_grad}:
            raise ValueError(
                "the Trainer's groups do not hold just the model's trainable parameters; freeze those that are to be "
                "left out, or build the optimizer yourself"
            )
        optimizer = build(choice.recipe, model, args, choice.options, own_keys)
        Installation.has_built = True
        _log.info("built %s: %s", type(optimizer).__name__, "; ".join(map(_described, optimizer.param_groups)))
        return optimizer


def _described(group: Group) -> str:
    shown = ("rank", "scale", "update_proj_gap", "use_muon", "state_bits", "lr", "weight_decay")
    return f"{len(group['params'])} tensors with " + ", ".join(f"{key}={group[key]}" for key in shown if key in group)
