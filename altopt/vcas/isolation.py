"""Running forward and backward passes that leave no trace."""

import contextlib
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from altopt._compat import gradient_hooks, never_traced, own_buffers
from altopt.vcas.graph import walk

_PLAIN_STATE = (int, float, Tensor, type(None))


def torch_generators(devices: Iterable[torch.device]) -> dict[torch.device | None, Tensor]:
    """The states of the global generators: the host's under None, and each device's. Reading them does not wait."""
    others = (each for each in devices if each.type not in ("cpu", "meta"))
    return {None: torch.get_rng_state()} | {each: torch.get_device_module(each).get_rng_state(each) for each in others}


@contextlib.contextmanager
def same_random_numbers(model: nn.Module) -> Iterator[None]:
    """Afterwards the global generators of Python, NumPy and torch are where they were."""
    python, numpy = random.getstate(), np.random.get_state()
    states = torch_generators({each.device for each in model.parameters()})
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(states.pop(None))
        for device, state in states.items():
            torch.get_device_module(device).set_rng_state(state, device)


@contextlib.contextmanager
def scratch_state(model: nn.Module) -> Iterator[None]:
    """`model`, and any other module that gets called, gets its buffers and counters back; DDP does not communicate."""
    seen: set[nn.Module] = set()

    @never_traced
    def isolate(root: nn.Module, _: Any = None) -> None:
        for module in () if root in seen else set(root.modules()) - seen:
            seen.add(module)
            buffers = own_buffers(module)
            undo.callback(buffers.update, dict(buffers))
            buffers.update({name: each.clone() for name, each in buffers.items() if each is not None})
            if isinstance(module, DistributedDataParallel):
                undo.enter_context(module.no_sync())
                undo.callback(setattr, module, "require_forward_param_sync", module.require_forward_param_sync)
                module.require_forward_param_sync = False
            else:  # Such as the length that a rotary embedding has cached its buffer for.
                plain = {name: each for name, each in vars(module).items() if isinstance(each, _PLAIN_STATE)}
                undo.callback(vars(module).update, plain)

    with contextlib.ExitStack() as undo, register_module_forward_pre_hook(isolate):
        isolate(model)
        yield


def backward_to(anchor: Tensor, loss: Tensor, scale: float, model: nn.Module) -> None:
    """Run the nodes between `loss` and `anchor`, and change no `.grad`."""
    if not isinstance(loss, Tensor) or loss.numel() != 1 or loss.grad_fn is None:
        raise ValueError("loss_fn must return a scalar tensor that depends on the model's trainable parameters")
    nodes = list(walk(loss.grad_fn, lambda _: True))
    if not any(node.name() == "CheckpointFunctionBackward" for node in nodes):
        torch.autograd.grad(loss * scale, anchor, allow_unused=True)
        return

    # Reentrant checkpointing works only under a full backward pass.
    leaves = {*model.parameters(), *(node.variable for node in nodes if hasattr(node, "variable"))}
    if any(map(gradient_hooks, leaves)):
        raise RuntimeError("a probe under reentrant checkpointing would run the parameters' hooks; use_reentrant=False")
    with contextlib.ExitStack() as undo:
        for leaf in leaves:
            undo.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None
        (loss * scale).backward()
