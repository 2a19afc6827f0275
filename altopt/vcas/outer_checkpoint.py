"""For releases of transformers whose blocks checkpoint in `__call__`, around `forward` rather than inside it."""

from typing import Any

from torch import nn

from altopt._compat import CHECKPOINT_FUNCTION
from altopt.vcas.block import BlockForward


def checkpoints_in_call(module: nn.Module) -> bool:
    return hasattr(module, "gradient_checkpointing") and type(module).__call__ is not nn.Module.__call__


class OuterCheckpoint:
    """Stands in for a block's checkpointing function.

    The model may replace that function at any time, so the module that calls the block puts this one back first.
    """

    def __init__(self, model: nn.Module, block: BlockForward) -> None:
        self.block, self.own = block, None
        path = block.name.split(".")
        ancestors = (model.get_submodule(".".join(path[:depth])) for depth in reversed(range(len(path))))
        caller = next((each for each in ancestors if not isinstance(each, nn.ModuleList | nn.ModuleDict)), model)
        self.hook = caller.register_forward_pre_hook(self._install)

    def __call__(self, function: Any, *args: Any) -> Any:
        return self.block.sampled(self.own, function, *args)

    def remove(self) -> None:
        self.hook.remove()
        if vars(self.block.module).get(CHECKPOINT_FUNCTION) is self:
            setattr(self.block.module, CHECKPOINT_FUNCTION, self.own)

    def _install(self, *_: Any) -> None:
        if (present := vars(self.block.module).get(CHECKPOINT_FUNCTION, self)) is not self:
            self.own = present
            setattr(self.block.module, CHECKPOINT_FUNCTION, self)
