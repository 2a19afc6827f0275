"""Making a Trainer's weights narrow before their floats reach its device, whoever moves them there."""

import contextlib
import functools
import inspect
import logging
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, Trainer, TrainingArguments

from altopt.hf.patching import replaced
from altopt.models.kinds import unwrapped_model
from altopt.narrow.model import Narrowing, make_float, make_narrow, narrow_weights_of, usually_narrow
from altopt.narrow.tensor import NarrowWeight
from altopt.recipes import Choice, store_as_chosen

_log = logging.getLogger("altopt")
Chooser = Callable[[TrainingArguments, nn.Module | None], Choice]


def narrow_for(trainer: Trainer, chooser: Chooser) -> None:
    """Store the Trainer's model as was chosen, and its reference alike."""
    choice, reference = chooser(trainer.args, trainer.model), _reference_of(trainer)
    will_be_narrow = choice.narrowing or narrow_weights_of(trainer.model)
    if will_be_narrow and _precomputes(trainer) and not narrow_weights_of(reference or trainer.model):
        raise ValueError(
            "precompute_ref_log_probs has scored the reference on float weights, from which narrow ones differ by more "
            "than training would; call altopt.quantize on the model and its ref_model before you build the trainer"
        )
    store_as_chosen(choice, trainer.model)
    round_reference_alike(trainer)


def round_reference_alike(trainer: Trainer) -> None:
    """DPO and GRPO compare the model with a reference, and only training should part the two."""
    own, reference = unwrapped_model(trainer.model).named_parameters(), _reference_of(trainer)
    stores = {name: param.store for name, param in own if isinstance(param, NarrowWeight)}
    for store in stores.values() if reference or _precomputes(trainer) else ():
        store.corrects_rounding = False
    if reference and (wanted := {param for name, param in reference.named_parameters() if name in stores}):
        narrowest = min(stores.values(), key=lambda store: store.bits)
        narrowing = Narrowing(narrowest.bits, narrowest.home.folder if narrowest.home.is_chosen else None)
        make_float(reference, [weight for weight in narrow_weights_of(reference) if weight not in wanted])
        make_narrow(reference, wanted, narrowing, "auto")


def _reference_of(trainer: Trainer) -> nn.Module | None:
    reference = getattr(trainer, "ref_model", None)
    return unwrapped_model(reference) if isinstance(reference, nn.Module) else None


def _precomputes(trainer: Trainer) -> bool:
    return getattr(trainer.args, "precompute_ref_log_probs", False)


def narrowing_new_models(trainer: Trainer, args: TrainingArguments, chooser: Chooser) -> Any:
    """A context in which the models of the Trainer's `model_init` are stored as was chosen."""
    make = trainer.call_model_init

    def call_model_init(*arguments: Any, **keywords: Any) -> nn.Module:
        model = make(*arguments, **keywords)
        store_as_chosen(chooser(args, model), model)
        return model

    return replaced(trainer, "call_model_init", call_model_init)


def narrowing_in_constructors(asks_for_it: Callable[[TrainingArguments], bool], chooser: Chooser) -> Any:
    """A context in which a Trainer that has data to train on makes its model narrow before it moves it."""
    construct = Trainer.__init__

    @functools.wraps(construct)
    def narrow_and_construct(trainer: Trainer, *arguments: Any, **keywords: Any) -> None:
        given = inspect.signature(construct).bind(trainer, *arguments, **keywords).arguments
        with contextlib.ExitStack() as undo:
            if (args := given.get("args")) and given.get("train_dataset") is not None and asks_for_it(args):
                undo.enter_context(narrowing_new_models(trainer, args, chooser))
                if (model := given.get("model")) is not None:
                    store_as_chosen(chooser(args, model), model)
            construct(trainer, *arguments, **keywords)

    return replaced(Trainer, "__init__", narrow_and_construct)


class EarlyMoves:
    """Until training begins, any of transformers' models is made narrow on its way to a GPU.

    Scripts, and TRL, move a model before a Trainer says which one is to train. The others get their floats back then.
    """

    def __init__(self, narrowing: Narrowing) -> None:
        self._narrowing, self._models, self._has_ended = narrowing, weakref.WeakSet[nn.Module](), False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        move, to_gpu = PreTrainedModel.to, PreTrainedModel.cuda
        load = inspect.getattr_static(PreTrainedModel, "from_pretrained").__func__

        @functools.wraps(move)
        def to(model: Any, *arguments: Any, **keywords: Any) -> Any:
            if torch.empty(0, device="cpu").to(*arguments, **keywords).is_cuda:
                self._narrow(model)
            return move(model, *arguments, **keywords)

        @functools.wraps(to_gpu)
        def cuda(model: Any, *arguments: Any, **keywords: Any) -> Any:
            self._narrow(model)
            return to_gpu(model, *arguments, **keywords)

        @functools.wraps(load)
        def from_pretrained(kind: Any, *arguments: Any, **keywords: Any) -> Any:
            gpu = _only_gpu_of(keywords.get("device_map"))
            if self._has_ended or gpu is None or keywords.get("quantization_config"):
                return load(kind, *arguments, **keywords)
            result = load(kind, *arguments, **keywords | {"device_map": None})
            (result[0] if isinstance(result, tuple) else result).to(gpu)
            return result

        with (
            replaced(PreTrainedModel, "to", to),
            replaced(PreTrainedModel, "cuda", cuda),
            replaced(PreTrainedModel, "from_pretrained", classmethod(from_pretrained)),
        ):
            yield

    def end(self, trainer: Trainer) -> None:
        """A teacher or a reward model must not stay rounded."""
        own = filter(None, (trainer.model, _reference_of(trainer)))
        kept, self._has_ended = {param for model in own for param in model.parameters()}, True
        while self._models:
            model = self._models.pop()
            make_float(model, [weight for weight in narrow_weights_of(model) if weight not in kept])

    def _narrow(self, model: Any) -> None:
        if self._has_ended or getattr(model, "hf_quantizer", None) or narrow_weights_of(model):
            return
        if wanted := {param for param in usually_narrow(model) if param.is_cpu}:
            make_narrow(model, wanted, self._narrowing, "auto")
            self._models.add(model)
            _log.info("%s goes to the GPU with narrow weights", type(model).__name__)


def _only_gpu_of(device_map: Any) -> torch.device | None:
    """None for a map that has no GPU, or may have several."""
    if isinstance(device_map, dict):
        return _only_gpu_of(device_map[""]) if device_map.keys() == {""} else None
    if device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        return torch.device("cuda") if torch.cuda.device_count() == 1 else None
    if device_map is None or device_map == "disk":
        return None
    return device if (device := torch.device(device_map)).type == "cuda" else None
