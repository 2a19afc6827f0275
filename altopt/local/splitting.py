"""Choosing how to cut a model, and what it is to learn."""

from typing import Any

from torch import nn

from altopt.kernels.tensors import DTYPE_CODES
from altopt.local.classification import Classification
from altopt.local.language import NextToken
from altopt.local.pieces import NANO_PARTS, NanoGPT, Pieces, refusal
from altopt.local.sequential import SequentialPieces
from altopt.local.task import Task
from altopt.local.traced import TracedPieces
from altopt.models.kinds import is_pretrained_model, unwrapped_model
from altopt.models.stand_in import data_parallel_refusal
from altopt.optim.shards import is_dtensor


def split_model(model: Any) -> tuple[Pieces, Task]:
    """The model's pieces and task, or an error that says why it has none."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    model = _unwrapped(model)
    _check_parameters(model)
    pieces: Pieces
    if is_pretrained_model(model):
        pieces = TracedPieces(model)
    elif hasattr(model, "wte") or hasattr(getattr(model, "transformer", None), "wte"):
        pieces = NanoGPT(model)
    elif isinstance(model, nn.Sequential) and type(model).forward is nn.Sequential.forward:
        pieces = SequentialPieces(model)
    else:
        nano = f"a nanoGPT-like module with {', '.join(NANO_PARTS)} and lm_head"
        raise refusal(model, f"local learning takes a plain nn.Sequential, a Hugging Face causal LM, or {nano}")
    inside = set(nn.ModuleList([*pieces.inputs, *pieces.blocks, *pieces.head]).parameters())
    for name, param in model.named_parameters():
        if param.requires_grad and param not in inside:
            raise ValueError(f"{name} is in none of the input stage, blocks and head, so it cannot train; freeze it")
    return pieces, Classification(pieces) if isinstance(pieces, SequentialPieces) else NextToken(pieces)


def _check_parameters(model: nn.Module) -> None:
    """An optimizer would find some of these faults too, but only after the blocks below had stepped."""
    if not any(param.requires_grad for param in model.parameters()):
        raise ValueError("the model has no parameter that requires a gradient")
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding) and module.sparse and module.weight.requires_grad:
            raise ValueError(f"{name} has sparse gradients; altopt needs dense ones (sparse=False)")
    device = next(model.parameters()).device
    for name, param in model.named_parameters():
        if is_dtensor(param) or param.device != device:
            raise ValueError(
                f"{name} is sharded or on another device; local learning needs the whole model on one. Load it without "
                "a device_map; to use several GPUs, start the program with torchrun and call set_accelerator"
            )
        if param.requires_grad and param.dtype not in DTYPE_CODES:
            raise ValueError(f"{name} is {param.dtype}; altopt trains float32, bfloat16 and float16")


def _unwrapped(model: Any) -> Any:
    """The module inside DDP, `torch.compile` and PEFT, whose adapters sit inside the blocks."""
    model = unwrapped_model(model)
    if isinstance(model, nn.DataParallel):
        if len(model.device_ids) > 1:
            raise ValueError(data_parallel_refusal("local learning", len(model.device_ids)))
        return _unwrapped(model.module)
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise ValueError("PEFT's prompt learning changes the model's input, which local learning cannot follow")
        return _unwrapped(model.get_base_model())
    return model
