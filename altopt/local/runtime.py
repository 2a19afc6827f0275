"""What an Accelerator or DDP adds to a step: mixed precision, and replicas in other processes."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from altopt._compat import SCALER_GOOD_STEPS, is_joining
from altopt.optim.collectives import sum_whole


class Runtime:
    """Without an Accelerator or DDP, a step runs in one process, in the model's own precision."""

    _ddp: Any = None

    def __init__(self, model: nn.Module, backend: str, accelerator: Any = None) -> None:
        self.backend = backend
        self.autocast: Any = contextlib.nullcontext
        self.scaler: torch.amp.GradScaler | None = None
        if accelerator is not None:
            _check(accelerator)
            self.autocast = accelerator.autocast
            self.scaler = accelerator.scaler if accelerator.scaler and accelerator.scaler.is_enabled() else None
        # DDP's `forward` is never called, so it averages nothing by itself.
        self._ddp = next((m for m in model.modules() if isinstance(m, nn.parallel.DistributedDataParallel)), None)
        self._group, self._has_unscaled = self._ddp and self._ddp.process_group, False
        has_peers = self._ddp or (accelerator and accelerator.num_processes > 1)
        self.rank, self.world = (dist.get_rank(self._group), dist.get_world_size(self._group)) if has_peers else (0, 1)

    def refuse_join(self) -> None:
        if self._ddp and is_joining(self._ddp):
            raise ValueError("local learning cannot run under DDP's join(): give every process as many batches")

    @property
    def loss_scale(self) -> tuple[float, int] | None:
        """The scaler's scale, and the number of steps since that changed."""
        state = self.scaler.state_dict() if self.scaler else None
        return (state["scale"], state[SCALER_GOOD_STEPS]) if state else None

    def load_loss_scale(self, scale: float, good_steps: int) -> None:
        assert self.scaler is not None
        self.scaler.load_state_dict(self.scaler.state_dict() | {"scale": scale, SCALER_GOOD_STEPS: good_steps})

    def backward(self, output: Tensor, grad: Tensor | None = None) -> None:
        """Backpropagate from a loss, or from `grad` at `output`. A frozen piece has nothing to do."""
        if output.requires_grad:
            grad = torch.ones_like(output) if grad is None else grad
            output.backward((self.scaler.scale(grad.float()) if self.scaler else grad).to(output.dtype))

    def gradient_at(self, hidden: Tensor) -> Tensor:
        """The gradient that `backward` left at `hidden`, unscaled and in fp32."""
        assert hidden.grad is not None
        grad = hidden.grad.float()
        return grad / self.scaler.scale(grad.new_ones(())) if self.scaler else grad

    def step(self, optimizer: Optimizer, params: Sequence[Tensor], clip: Callable[[], None]) -> None:
        """`params` are those with gradients. The scaler skips the step if any of these overflowed."""
        if not (self.scaler and params):
            clip()
            optimizer.step()
            return
        with contextlib.ExitStack() as undo:
            for param in (param for param in params if param.dtype is torch.float16):  # The scaler refuses fp16 ones.
                grad, param.grad = param.grad, None
                undo.callback(setattr, param, "grad_dtype", param.grad_dtype)
                undo.callback(setattr, param, "grad", None)
                param.grad_dtype = torch.float32
                param.grad = None if grad is None else grad.float()
            self.scaler.unscale_(optimizer)
            self._has_unscaled = True
            clip()
            self.scaler.step(optimizer)

    def end_step(self) -> None:
        if self.scaler and self._has_unscaled:
            self.scaler.update()
        self._has_unscaled = False

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its mean over the processes, in one exchange."""
        if self.world > 1 and tensors:
            sum_whole(self._group, tensors, self.world)

    def share(self, module: nn.Module) -> None:
        """Give every process the first one's weights and buffers."""
        for tensor in (*module.parameters(), *module.buffers()) if self.world > 1 else ():
            dist.broadcast(dense := tensor.detach().contiguous(), group=self._group, group_src=0)
            tensor.detach().copy_(dense)


def _check(accelerator: Any) -> None:
    if not all(hasattr(accelerator, name) for name in ("autocast", "distributed_type", "mixed_precision")):
        raise TypeError(f"set_accelerator takes an accelerate.Accelerator, not {type(accelerator).__name__}")
    kind = accelerator.distributed_type.value
    if kind != "NO" and not kind.startswith("MULTI_"):
        raise ValueError(f"local learning keeps a whole model in each process, and cannot run under {kind}")
    if accelerator.mixed_precision == "fp8":
        raise ValueError("local learning offers the mixed precisions 'bf16' and 'fp16', not 'fp8'")
    if accelerator.gradient_accumulation_steps != 1:
        raise ValueError("each block steps on every batch, so gradient_accumulation_steps must be 1")
