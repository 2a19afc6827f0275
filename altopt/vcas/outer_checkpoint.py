"""For releases of transformers whose blocks checkpoint in `__call__`, around `forward` rather than inside it."""

import functools
from typing import Any

from torch import nn

from altopt._compat import CHECKPOINT_FUNCTION
from altopt.models.stand_in import Hook, keep_copies_plain
from altopt.vcas.block import BlockForward


def checkpoints_in_call(module: nn.Module) -> bool:
    return hasattr(module, "gradient_checkpointing") and type(module).__call__ is not nn.Module.__call__


class OuterCheckpoint:
    """It stands in for a block's checkpointing function.

    The model may replace that function at any time, so the module that calls the block puts this one back first.
    """

    def __init__(self, block: BlockForward, caller: nn.Module) -> None:
        self.block, self.hook = block, caller.register_forward_pre_hook(self._install)
        self.own: Any = None
        keep_copies_plain(caller)

    def __call__(self, function: Any, *args: Any) -> Any:
        return self.block.sampled(self.own, function, *args)

    def __reduce__(self) -> Any:
        """A copy of the block gets the model's own function."""
        return functools.partial, (self.own,)

    def remove(self) -> None:
        self.hook.remove()
        if getattr(self.block.module, CHECKPOINT_FUNCTION, None) is self:
            setattr(self.block.module, CHECKPOINT_FUNCTION, self.own)

    @property
    def _install(self) -> "_Installer":
        """The caller's hook. Pickles of release 0.1.0 ask for it by this name."""
        return _Installer(self)


class _Installer(Hook):
    def __init__(self, outer: OuterCheckpoint | None = None) -> None:
        self._outer = outer

    def __call__(self, *_: Any) -> None:
        if (outer := self._outer) and (present := getattr(outer.block.module, CHECKPOINT_FUNCTION, outer)) is not outer:
            outer.own = present
            setattr(outer.block.module, CHECKPOINT_FUNCTION, outer)

    def __reduce__(self) -> Any:
        """A model from such a pickle does not strip its copies of this hook, so there it does nothing."""
        return _Installer, ()
