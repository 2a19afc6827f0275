"""Taking the place of TRL's own chunked head, which forms a whole gradient in fp32 and takes four products."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from altopt import _compat
from altopt.head.logits import is_fusable, marked
from altopt.head.losses import summarise
from altopt.head.operands import Deferral
from altopt.kernels.softmax.spec import Curve

_IGNORED = -100


def trl_is_known() -> bool:
    """Whether TRL has been imported, and its head is one that this file was written for."""
    theirs = getattr(sys.modules.get(_compat.TRL_MODULE), _compat.TRL_FUNCTION, None)
    return isinstance(theirs, _LogProbabilities) or _compat.is_trls_function(theirs)


@contextlib.contextmanager
def in_place_of_trls(head: nn.Module, deferral: Deferral, inputs: Mapping[str, Any]) -> Iterator[None]:
    """`inputs` are the keywords of the model's call. TRL looks its function up anew in each."""
    home = sys.modules[_compat.TRL_MODULE]
    theirs = getattr(home, _compat.TRL_FUNCTION)
    theirs = theirs.theirs if isinstance(theirs, _LogProbabilities) else theirs
    setattr(home, _compat.TRL_FUNCTION, _LogProbabilities(theirs, head, deferral, inputs))
    try:
        yield
    finally:
        setattr(home, _compat.TRL_FUNCTION, theirs)


class _LogProbabilities:
    def __init__(self, theirs: Any, head: nn.Module, deferral: Deferral, inputs: Mapping[str, Any]) -> None:
        self.theirs, self._head, self._deferral = theirs, head, deferral
        self._labels = inputs["labels"][:, 1:] if inputs.get("shift_labels") is None else inputs["shift_labels"]

    def apply(self, *args: Any) -> tuple[Tensor | None, ...]:
        fits = not _compat.is_under_compile() and len(_compat.TRL_ARGUMENTS) - len(args) in (0, 1)
        return (self._fused(*args) if fits else None) or self.theirs.apply(*args)

    def _fused(self, hidden: Any, weight: Any, bias: Any, targets: Tensor, *options: Any) -> tuple[Any, ...] | None:
        """None for a call that TRL must take, such as one that scores several tokens at each position."""
        temperature, _, cap, scale, wanted, *narrowings = options
        is_cast = hidden.dtype is weight.dtype or torch.is_autocast_enabled(hidden.device.type)
        if weight is not self._head.weight or not is_cast or any(each is not None for each in narrowings):
            return None
        if not set(wanted) <= {"log_probs", *_compat.TRL_OUTPUTS} or min(temperature, scale, cap or 1) <= 0:
            return None
        if (hidden := marked(hidden, self._head, self._deferral)).__class__ is Tensor:
            return None
        logits = self._head.forward(hidden)  # TRL runs none of the head's hooks either.
        if not is_fusable(logits) or logits.lazy.steps or logits.lazy.operands.bias is not bias:
            return None
        logits = (Curve(cap / temperature, scale / cap) if cap else Curve(scale / temperature)).of(logits)
        if not is_fusable(logits):
            return None
        figures = summarise(logits, targets, self._is_labelled(targets))
        others = figures.entropy, figures.log_sum_of_squares, figures.mean_logit, figures.is_top.bool()
        chosen = (each if name in wanted else None for name, each in zip(_compat.TRL_OUTPUTS, others, strict=True))
        return -figures.loss, *chosen, None

    def _is_labelled(self, targets: Tensor) -> Tensor:
        """On a CPU, TRL scores the unlabelled positions too, with a target of 0, and then discards their figures."""
        labels = self._labels.flatten()
        if targets.is_cpu and labels.is_cpu and torch.equal(labels.clamp(min=0), targets):
            return labels != _IGNORED
        return torch.ones_like(targets, dtype=torch.bool)
