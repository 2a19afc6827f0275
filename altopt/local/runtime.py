"""What an Accelerator adds to a step: mixed precision, and replicas in other processes."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from altopt._compat import unscale_each, update_loss_scale
from altopt.optim.collectives import sum_whole


class LossScale:
    """fp16 loss scaling that stays on the device: a `GradScaler` would wait for it once for each block."""

    def __init__(self, scaler: Any, device: torch.device) -> None:
        self._rule = (scaler.get_growth_factor(), scaler.get_backoff_factor(), scaler.get_growth_interval())
        self.value = torch.full((), scaler.get_scale(), dtype=torch.float32, device=device)
        self.good_steps = torch.zeros((), dtype=torch.int32, device=device)
        self._overflowed = torch.zeros_like(self.value)

    def unscale(self, grads: list[Tensor]) -> None:
        """If any of them overflowed, all become zero."""
        overflowed = torch.zeros_like(self.value)
        unscale_each(grads, overflowed, self.value.reciprocal())
        dropped = overflowed.bool()
        for grad in grads:
            grad.masked_fill_(dropped, 0.0)
        self._overflowed = torch.maximum(self._overflowed, overflowed)

    def update(self) -> None:
        update_loss_scale(self.value, self.good_steps, self._overflowed, *self._rule)
        self._overflowed.zero_()


class Runtime:
    """Without an accelerator: one process, in the model's own precision."""

    def __init__(self, accelerator: Any = None) -> None:
        self.rank, self.world = 0, 1
        self.autocast: Any = contextlib.nullcontext
        self.loss_scale: LossScale | None = None
        if accelerator is not None:
            _check(accelerator)
            self.rank, self.world = accelerator.process_index, accelerator.num_processes
            self.autocast = accelerator.autocast
            if accelerator.scaler is not None and accelerator.scaler.is_enabled():
                self.loss_scale = LossScale(accelerator.scaler, accelerator.device)

    def backward(self, output: Tensor, grad: Tensor | None = None) -> None:
        """From a loss, or from `grad` at `output`. A frozen piece has nothing to do."""
        if not output.requires_grad:
            return
        if self.loss_scale is not None:
            grad = self.loss_scale.value.clone() if grad is None else grad * self.loss_scale.value
        output.backward(None if grad is None else grad.to(output.dtype))

    def gradient_at(self, hidden: Tensor) -> Tensor:
        """What `backward` left there, in fp32."""
        assert hidden.grad is not None
        return hidden.grad.float() if self.loss_scale is None else hidden.grad.float() / self.loss_scale.value

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its mean over the processes, in one exchange."""
        if self.world > 1 and tensors:
            sum_whole(None, tensors, self.world)

    def share(self, tensors: Iterable[Tensor]) -> None:
        """Give every process the first one's values."""
        if self.world > 1:
            for tensor in tensors:
                shared = tensor.detach().contiguous()
                dist.broadcast(shared, src=0)
                tensor.detach().copy_(shared)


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
