"""Reading a user's model: what wraps it, and which layers a name means."""

import re
from typing import Any

from torch import nn

from altopt._compat import COMPILED_MODULE


def unwrapped_model(model: Any) -> Any:
    """The module inside DDP and `torch.compile`."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrapped_model(model.module)
    return unwrapped_model(getattr(model, COMPILED_MODULE)) if hasattr(model, COMPILED_MODULE) else model


def is_linear(module: nn.Module) -> bool:
    """GPT-2's `Conv1D` is known by its name, since transformers need not be installed."""
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def target_pattern(target: str) -> re.Pattern[str]:
    try:
        return re.compile(target)
    except re.error as error:
        raise ValueError(f"target_modules entry {target!r} is not a name or a regular expression: {error}") from error
