"""Making a Trainer build altopt's optimizer where it would build its own.

`attach` and `install` both replace `Trainer.get_optimizer_cls_and_kwargs`, which every subclass asks, so that the rest
of a subclass's set-up still runs: its choice of what decays, its rates for single layers, the parameters of its loss.
Both also wrap `train`, which checks that the optimizer arrived, and sets the backward pass up for as long as it runs.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any, Self

from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments

from altopt.galore import AdamW8bit
from altopt.head.handle import IS_COMPILED, FusedHead
from altopt.hf.callbacks import LowRankBackward, StepInBackward
from altopt.hf.choice import TRAINER_NAMES, chosen, name_in, options_in, refuse_the_trainers_options, settings_in
from altopt.hf.groups import FromGroups, given_groups, scheduled_as_given
from altopt.hf.narrow import Chooser, EarlyMoves, narrow_for, narrowing_in_constructors, narrowing_new_models
from altopt.hf.patching import replaced
from altopt.optim.optimizer import RuleOptimizer, unwrapped
from altopt.recipes import (
    NARROW_OPTIONS,
    SWITCHES,
    Choice,
    choose,
    log_what_was_built,
    start_fused_head,
)

_ASK = "get_optimizer_cls_and_kwargs"


def attach(trainer: Trainer, name: str | None = None, **options: Any) -> Trainer:
    """Make a Trainer of any class train as `altopt.prepare` would, with the same options, and return it.

    The rate, betas, epsilon and decay are those of its arguments. Given a `name`, one of `altopt.hf.optimizer`'s or of
    the Trainer's that `install` covers, the defaults are the classes' own, and not `prepare`'s.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"attach takes a transformers Trainer first, not {type(trainer).__name__}")
    if trainer.optimizer is not None:
        raise ValueError("the Trainer has an optimizer already; attach before it trains, and give it no optimizers=")
    if name is not None:
        refuse_the_trainers_options(trainer.args)

    def chooser(args: TrainingArguments, model: nn.Module | None) -> Choice:
        return chosen(name, options_in(args, model) | options, args)

    def ask(args: TrainingArguments, model: nn.Module | None = None) -> Any:
        return _class_and_keywords(chooser, args, trainer.model if model is None else model)

    def with_ours(method: str, *arguments: Any, **keywords: Any) -> Any:
        with replaced(Trainer, _ASK, staticmethod(ask)):
            return _of_its_class(trainer, method)(*arguments, **keywords)

    def train(*arguments: Any, **keywords: Any) -> Any:
        with _while_training(trainer, chooser):
            return _of_its_class(trainer, "train")(*arguments, **keywords)

    narrow_for(trainer, chooser)
    for method in (_ASK, "create_optimizer"):  # A subclass's own may ask the class, not the instance.
        setattr(trainer, method, functools.partial(with_ours, method))
    trainer.train, trainer.optimizer_cls_and_kwargs = train, None
    return trainer


def install(**options: Any) -> "Installation":
    """From now on, the Trainer's names for GaLore and 8-bit AdamW build altopt's optimizers, in every subclass.

    Their `optim_args` also take the options of `attach`. Given any option here, such as `method=`, every Trainer trains
    as after `attach(trainer, **options)`, whatever its `optim` is. `handle.remove()` undoes it, as does leaving
    `with handle:`. A second call returns the same handle.
    """
    choose(options)
    if options and (earlier := Installation.current) and earlier.options != options:
        if earlier.options:
            raise ValueError(f"altopt is installed already, with the options {earlier.options}; remove() that first")
        earlier.remove()
    Installation.current = Installation.current or Installation(options)
    return Installation.current


class Installation:
    """What `install` returns."""

    current: "Installation | None" = None

    def __init__(self, options: dict[str, Any]) -> None:
        self.options, their_ask, their_train = options, getattr(Trainer, _ASK), Trainer.train
        running: list[Trainer] = []
        early = EarlyMoves(narrowing) if (narrowing := choose(options).narrowing) else None

        def asks_for_narrow_weights(args: TrainingArguments) -> bool:
            is_ours = bool(options) or name_in(args) in TRAINER_NAMES
            return is_ours and (early is not None or "weight_bits" in (args.optim_args or ""))

        def chooser(args: TrainingArguments, model: nn.Module | None) -> Choice:
            return chosen(None if options else name_in(args), options_in(args, model) | options, args)

        def ask(args: TrainingArguments, model: nn.Module | None = None) -> Any:
            if not options and name_in(args) not in TRAINER_NAMES:
                if any(
                    f"{key}=" in (args.optim_args or "").replace(" ", "")
                    for key in ("method", *SWITCHES, *NARROW_OPTIONS)
                ):
                    raise ValueError(
                        f"optim_args={args.optim_args!r} would be ignored under optim={name_in(args)!r}; "
                        f"set optim to one of {', '.join(TRAINER_NAMES)}"
                    )
                return their_ask(args, model)
            if model is None and running and (options or chooser(args, None).method != "adamw_8bit"):
                model = running[-1].model
            return _class_and_keywords(chooser, args, model)

        @functools.wraps(their_train)
        def train(trainer: Trainer, *arguments: Any, **keywords: Any) -> Any:
            is_attached = any(type(each) is _Start for each in trainer.callback_handler.callbacks)
            if early:
                early.end(trainer)
            with contextlib.ExitStack() as stack:
                if not is_attached and (options or name_in(trainer.args) in TRAINER_NAMES):
                    if options:
                        stack.enter_context(replaced(trainer, "optimizer_cls_and_kwargs", None))
                    stack.enter_context(_while_training(trainer, chooser))
                    running.append(trainer)
                    stack.callback(running.pop)
                return their_train(trainer, *arguments, **keywords)

        self._undo = contextlib.ExitStack()
        self._undo.enter_context(replaced(Trainer, _ASK, staticmethod(ask)))
        self._undo.enter_context(replaced(Trainer, "train", train))
        self._undo.enter_context(narrowing_in_constructors(asks_for_narrow_weights, chooser))
        if early:
            self._undo.enter_context(early.watching())

    def remove(self) -> None:
        """The Trainer's names mean its own optimizers again. Removing twice is harmless."""
        self._undo.close()
        if Installation.current is self:
            Installation.current = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.remove()


@contextlib.contextmanager
def _while_training(trainer: Trainer, chooser: Chooser) -> Iterator[None]:
    """All that this sets up ends with `train`, also if that raises."""
    start, create_scheduler = _Start(chooser), trainer.create_scheduler
    is_subclassed = getattr(create_scheduler, "__func__", None) is not Trainer.create_scheduler

    def with_the_trainers_groups(*arguments: Any, **keywords: Any) -> Any:
        def create() -> Any:
            trainer.lr_scheduler = None
            result = create_scheduler(*arguments, **keywords)
            return trainer.lr_scheduler or result

        if not is_subclassed or trainer.optimizer is None or trainer.lr_scheduler is not None:
            return create_scheduler(*arguments, **keywords)
        return scheduled_as_given(unwrapped(trainer.optimizer), create) or create()

    narrow_for(trainer, chooser)
    trainer.add_callback(start)
    try:
        new_models = narrowing_new_models(trainer, trainer.args, chooser)
        with replaced(trainer, "create_scheduler", with_the_trainers_groups), new_models:
            yield
    finally:
        trainer.remove_callback(start)
        start.on_train_end()


class _Start(TrainerCallback):
    """Sees that the optimizer arrived, and sets up the backward pass and the head that were chosen with it."""

    def __init__(self, chooser: Chooser) -> None:
        self._chooser = chooser
        self._backward: LowRankBackward | StepInBackward | None = None
        self._head: FusedHead | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, *, model: Any, optimizer: Any, **_: Any) -> None:
        self.on_train_end()  # A search for the batch size begins again without an end.
        choice, inner = self._chooser(args, None), unwrapped(optimizer)
        if not isinstance(inner, RuleOptimizer) or (choice.is_tuned and inner not in given_groups):
            raise ValueError(
                f"altopt's {choice.method!r} was asked for, but the Trainer was given or built an optimizer "
                f"of its own, {type(inner).__name__}. Let its create_optimizer ask {_ASK}"
            )
        if choice.backward:
            self._backward = StepInBackward() if choice.backward == "step_in_backward" else LowRankBackward()
            self._backward.on_train_begin(args, state, control, model=model, optimizer=optimizer)
        self._head = start_fused_head(choice, model)
        obstacle = "nn.DataParallel copies it" if args.n_gpu > 1 else IS_COMPILED if args.torch_compile else None
        if args.label_smoothing_factor:
            obstacle = "the Trainer smooths the labels, and computes the loss itself"
        log_what_was_built(choice, model, inner, obstacle)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._backward:
            self._backward.remove()
        if self._head:
            self._head.remove()


def _class_and_keywords(chooser: Chooser, args: TrainingArguments, model: nn.Module | None) -> tuple[type, Any]:
    choice, settings = chooser(args, model), settings_in(args)
    if model is not None:
        return FromGroups, {"lr": settings["lr"], "choice": choice, "trained": model, "args": args}
    if choice.method != "adamw_8bit" or choice.is_tuned:
        raise ValueError(f"{choice.method!r} finds its layers in the model; pass that to {_ASK}")
    return AdamW8bit, {key: settings[key] for key in ("lr", "betas", "eps")} | choice.options


def _of_its_class(trainer: Trainer, method: str) -> Any:
    return inspect.getattr_static(type(trainer), method).__get__(trainer)
