"""Switching the fused head on and off."""

import contextlib
import logging
import weakref
from typing import Any, Self

import torch
from torch import Tensor, nn

from altopt import _compat
from altopt.head.logits import deferring
from altopt.head.operands import Deferral
from altopt.head.trl import in_place_of_trls, trl_is_known
from altopt.kernels.backends import check_backend_name
from altopt.kernels.tensors import DTYPE_CODES
from altopt.models.kinds import is_pretrained_model, output_embeddings, unwrapped_model
from altopt.models.stand_in import Hook, hooks_in, keep_copies_plain, release_copies
from altopt.narrow.tensor import NarrowWeight

_log = logging.getLogger("altopt.head")
IS_COMPILED = "torch.compile takes the whole model"


def fuse_head(model: nn.Module, *, backend: str = "auto") -> "FusedHead":
    """From now on, a causal language model of transformers' computes its loss without ever holding its logits.

    `prepare` calls this itself. It works under any optimizer, with PEFT, and in TRL's trainers. `outputs.logits` are
    computed if they are read before the weights move. `handle.remove()` ends it, as does leaving `with handle:`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fuse_head takes the model first, not {type(model).__name__}")
    check_backend_name(backend)
    check_has_a_head(model)
    if fused_heads_in(model):
        raise ValueError("the fused head is on already for this model; remove() that one first")
    return FusedHead(model, backend)


def language_models_in(model: nn.Module) -> list[nn.Module]:
    """The causal models, and PEFT's wrappers of them, which call their `forward` directly."""
    modules = [each for each in model.modules() if unwrapped_model(each) is each]
    causal: list[Any] = [each for each in modules if is_pretrained_model(each) and hasattr(each, "generate")]
    heads = {output_embeddings(each) for each in causal if not each.config.is_encoder_decoder} - {None}
    return [each for each in modules if hasattr(each, "generate") and output_embeddings(each) in heads]


def check_has_a_head(model: nn.Module) -> None:
    if not language_models_in(model):
        raise ValueError(
            f"the fused head needs one of transformers' causal language models, not {type(model).__name__}"
        )


def fused_heads_in(model: nn.Module) -> set["FusedHead"]:
    return {hook.handle for hook in hooks_in(model, _AroundForward)}


class FusedHead:
    """What `fuse_head` returns. The model's hooks keep it alive."""

    def __init__(self, model: nn.Module, backend: str) -> None:
        self.backend, self._hooks = backend, list[Any]()
        for module in language_models_in(model):
            hook = _AroundForward(self, module)
            before = module.register_forward_pre_hook(hook, with_kwargs=True)
            self._hooks.append((hook, before, module.register_forward_hook(hook, with_kwargs=True, always_call=True)))
            keep_copies_plain(module)

    def remove(self) -> None:
        """The model has its own head again. Removing twice is harmless."""
        while self._hooks:
            hook, *handles = self._hooks.pop()
            hook.undo.close()
            for handle in handles:
                handle.remove()
            if (module := hook.module()) is not None:
                release_copies(module)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.remove()

    def obstacle(self) -> str | None:
        """Why the model keeps its own head, if it does. This runs the model on a few tokens, where it can."""
        return next(filter(None, (_obstacle_in(hook.module(), self.backend) for hook, *_ in self._hooks[-1:])), None)


class _AroundForward(Hook):
    """It defers the head's product during each call that has labels and will have a gradient."""

    def __init__(self, handle: FusedHead, module: nn.Module) -> None:
        self.handle, self.module, self.undo = handle, weakref.ref(module), contextlib.ExitStack()
        self._deferral: Deferral | None = None
        self._reads_logits = self._has_logged = False

    def __call__(self, module: nn.Module, args: Any, kwargs: dict[str, Any], *output: Any) -> None:
        if _compat.is_under_compile() or module is not self.module():  # `nn.DataParallel`'s replicas share hooks.
            return
        self.undo.close()  # After an interruption, torch calls no second hook.
        deferral, self._deferral = self._deferral, None
        if output and deferral and deferral.reader and not self._reads_logits:
            self._reads_logits = True
            _log.warning("%s keeps its own head, since %s", type(module).__name__, _what_reads(deferral))
        if not output and isinstance(kwargs.get("labels"), Tensor) and _is_an_ordinary_training_pass():
            self._begin(module, kwargs)

    def _begin(self, module: nn.Module, kwargs: dict[str, Any]) -> None:
        head = output_embeddings(module)
        if head is None or _obstacle_at(head):
            return
        if not kwargs.get(_compat.TRL_KEYWORD):
            if not self._reads_logits:
                self._deferral = Deferral(self.handle.backend)
                self.undo.enter_context(deferring(head, self._deferral))
        elif trl_is_known():
            self.undo.enter_context(in_place_of_trls(head, Deferral(self.handle.backend), kwargs))
        elif not self._has_logged:
            self._has_logged = True
            _log.warning("TRL keeps its own head, since altopt does not know this version of it")


def _is_an_ordinary_training_pass() -> bool:
    return torch.is_grad_enabled() and not (_compat.transforms_are_on() or torch.jit.is_tracing())


def _what_reads(deferral: Deferral) -> str:
    return f"its forward pass reads all logits, with {deferral.reader}"


def _obstacle_at(head: Any) -> str | None:
    if not (isinstance(head, nn.Linear) or hasattr(head, "modules_to_save")):  # PEFT's wrapper of a trained copy.
        return f"its head is a {type(head).__module__}.{type(head).__name__}"
    return None if head.weight.dtype in DTYPE_CODES else f"its head is in {head.weight.dtype}"


def _obstacle_in(model: Any, backend: str) -> str | None:
    head: Any = output_embeddings(model)
    if obstacle := _obstacle_at(head):
        return obstacle
    # A sharded model would communicate, and one with values elsewhere cannot run. Their first pass logs an obstacle.
    known = (nn.Parameter, NarrowWeight)
    if not all(type(each) in known and each.device == head.weight.device for each in model.parameters()):
        return None
    if (device := head.weight.device).type == "meta" or _compat.is_managed_by_fsdp(head):
        return None
    ids, deferral = torch.arange(3, 7, device=device)[None] % len(head.weight), Deferral(backend)
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        undo.enter_context(torch.random.fork_rng([device] * (device.type != "cpu"), device_type=device.type))
        for context in (torch.enable_grad(), torch.compiler.set_stance("force_eager"), deferring(head, deferral)):
            undo.enter_context(context)
        try:
            model.forward(input_ids=ids, labels=ids)
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
            _log.debug("%s does not run on token ids alone: %s", type(model).__name__, error)
            return None
    if deferral.reader:
        return _what_reads(deferral)
    return None if deferral.is_fused else "its loss is not the cross-entropy of its head's product"
