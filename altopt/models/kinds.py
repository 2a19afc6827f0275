"""Reading a user's model: what wraps it, and what kind a layer is."""

import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from altopt._compat import CHECKPOINTED_MODULE, COMPILED_MODULE

_WRAPPERS = re.compile(
    rf"^(({COMPILED_MODULE}|module|base_model\.model)\.)+"
    rf"|(?<![^.])({COMPILED_MODULE}|{CHECKPOINTED_MODULE}|base_layer|original_module|modules_to_save\.[^.]+)\."
)


def unwrapped_model(model: Any) -> Any:
    """The module inside DDP and `torch.compile`."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrapped_model(model.module)
    return unwrapped_model(getattr(model, COMPILED_MODULE)) if hasattr(model, COMPILED_MODULE) else model


def is_compiled(model: Any) -> bool:
    """Whether `torch.compile` has wrapped the whole model, inside DDP or outside."""
    return hasattr(model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model, COMPILED_MODULE)


def is_pretrained_model(model: Any) -> bool:
    """Whether it is one of transformers', which need not be installed."""
    return any(each.__name__ == "PreTrainedModel" for each in type(model).__mro__)


def has_peft_adapters(model: nn.Module) -> bool:
    """Whether it is a PEFT model, or a part of one, or was given an adapter by transformers' `add_adapter`."""
    return hasattr(model, "peft_config") or any(hasattr(type(each), "adapter_layer_names") for each in model.modules())


def own_path(name: str) -> list[str]:
    """The parts of a name, without those that DDP, `torch.compile`, checkpointing and PEFT's wrappers add."""
    return _WRAPPERS.sub("", name).split(".")


def output_embeddings(model: Any) -> nn.Module | None:
    """A language model's head: the module that the model says it is, or else its `lm_head`."""
    model = unwrapped_model(model)
    head = model.get_output_embeddings() if callable(getattr(model, "get_output_embeddings", None)) else None
    head = getattr(model, "lm_head", None) if head is None else head
    return head if isinstance(head, nn.Module) else None


def is_linear(module: nn.Module) -> bool:
    """GPT-2's `Conv1D` is known by its name, since transformers need not be installed."""
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def grouped_experts_forward(module: nn.Module) -> Callable[..., Any] | None:
    """The grouped implementation in transformers' registry, if the module's own `forward` asks that registry."""
    registry = getattr(sys.modules.get("transformers.integrations.moe"), "ALL_EXPERTS_FUNCTIONS", None)
    forward = type(module).forward
    if registry is None or not inspect.isfunction(forward):
        return None
    return registry["grouped_mm"] if any(cell.cell_contents is registry for cell in forward.__closure__ or ()) else None


def is_plain_product(module: nn.Module) -> bool:
    """Whether its class's `forward` is that of `nn.Linear` or `Conv1D`."""
    forward = type(module).forward
    conv1d = forward.__qualname__ == "Conv1D.forward" and forward.__module__.startswith("transformers.")
    return forward is nn.Linear.forward or conv1d
