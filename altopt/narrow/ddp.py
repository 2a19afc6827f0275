"""Narrow weights under DDP, which must not see them: its buckets would be as large as the float weights."""

import copy
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from altopt import _compat
from altopt.narrow.store import Slab
from altopt.narrow.tensor import NarrowWeight


class _Hidden:
    """The names that DDP leaves alone: the user's, and those of the narrow weights that train when DDP asks."""

    def __init__(self, model: nn.Module, given: Iterable[str]) -> None:
        self._model, self.given, self.wrappers = weakref.ref(model), list(given), weakref.WeakSet[nn.Module]()

    def __iter__(self) -> Iterator[str]:
        model: Any = self._model()
        trained = sorted((param for param in model.parameters() if param.requires_grad), key=torch.numel)
        narrow = [param for param in trained if type(param) is NarrowWeight]
        hidden = narrow[1:] if len(narrow) == len(trained) else narrow  # DDP refuses a model with nothing for it.
        return iter([*self.given, *_compat.names_for_ddp(model, set(hidden))])

    def __deepcopy__(self, memo: Any) -> "_Hidden":
        return _Hidden(copy.deepcopy(self._model(), memo), self.given)  # type: ignore[arg-type]

    def __reduce__(self) -> Any:
        """A pickled model has float weights."""
        return list, (self.given,)


def hide_from_ddp(model: nn.Module) -> None:
    if not isinstance(given := vars(model).get(_compat.IGNORED_BY_DDP, ()), _Hidden):
        vars(model)[_compat.IGNORED_BY_DDP] = _Hidden(model, given)


def show_to_ddp(model: nn.Module) -> None:
    """A wrapper that knew the narrow weights would never average the gradients of those that replace them."""
    if isinstance(hidden := vars(model).get(_compat.IGNORED_BY_DDP), _Hidden):
        del vars(model)[_compat.IGNORED_BY_DDP]
        vars(model).update({_compat.IGNORED_BY_DDP: hidden.given} if hidden.given else {})
        for wrapper in hidden.wrappers:
            wrapper.register_forward_pre_hook(_refuse_training)


def _refuse_training(*_: Any) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("altopt.restore has replaced the weights that this DDP wrapper knew; wrap the model anew")


@torch.no_grad()
def agree_under(ddp: Any) -> None:
    """Give every process the first one's narrow weights, as a new wrapper does with the others. All must call."""
    every = [each for module in ddp.modules() if isinstance(each := vars(module).get(_compat.IGNORED_BY_DDP), _Hidden)]
    if all(ddp in hidden.wrappers for hidden in every):
        return

    def from_the_first(slabs: Iterator[Slab]) -> Iterator[Slab]:
        for rows, slab in slabs:
            dist.broadcast(slab, group=ddp.process_group, group_src=0)
            yield rows, slab

    for name, param in ddp.module.named_parameters():
        if type(param) is NarrowWeight and name in ddp.parameters_to_ignore and ddp.process_group.size() > 1:
            param.store.rewrite(from_the_first(param.store.slabs()), param.device)
    for hidden in every:
        hidden.wrappers.add(ddp)
