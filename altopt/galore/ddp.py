"""Averaging projected gradients, in place of whole ones, between DDP replicas."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from altopt._compat import is_joining, never_traced
from altopt.galore.geometry import geometry_of
from altopt.galore.optimizer import GaLore
from altopt.galore.rule import steady_projector
from altopt.kernels.backends import select_backend
from altopt.optim.optimizer import unwrapped


def low_rank_all_reduce(model: DistributedDataParallel, optimizer: torch.optim.Optimizer) -> None:
    """Give `model` a communication hook that exchanges only what `optimizer` will read. Call it before training.

    Between refreshes, a projected weight's `.grad` is then the part of the mean gradient that lies in its subspace.
    The step is the same, but norm clipping sees that part alone. A step that refreshes exchanges the whole gradient.
    """
    galore = unwrapped(optimizer)
    if not isinstance(model, DistributedDataParallel):
        raise TypeError(f"low_rank_all_reduce needs the DistributedDataParallel wrapper, not a {type(model).__name__}")
    if not isinstance(galore, GaLore):
        raise TypeError(f"low_rank_all_reduce needs one of altopt's GaLore optimizers, not {type(galore).__name__}")
    for rule in galore._rules:
        rule.check_low_rank_gradients(galore.param_groups, "low_rank_all_reduce")
    if not {slot.param for slot in galore._slots() if geometry_of(slot)} & set(model.parameters()):
        raise ValueError("the optimizer projects none of this model's weights, so there is nothing to save")
    group = model.process_group

    @never_traced
    def reduce_bucket(optimizer: GaLore, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        slots = {slot.param: slot for slot in optimizer._slots()}
        params, buffer = bucket.parameters(), bucket.buffer()
        # The bucket holds each gradient with its parameter's strides, which its own views ignore.
        grads = [_strided_like(param, view) for param, view in zip(params, bucket.gradients(), strict=True)]
        projectors = [
            steady_projector(slots[param], optimizer.state.get(param, {})) if param in slots else None
            for param in params
        ]
        backend = select_backend(optimizer._backend_choice, buffer.device)
        parts = [each.down(backend, grad) if each else grad for each, grad in zip(projectors, grads, strict=True)]
        if not any(projectors):
            reduced = dist.all_reduce(buffer.div_(group.size()), group=group, async_op=True)
            return reduced.get_future().then(lambda done: done.value()[0])
        message = torch.cat([(part.flatten() / group.size()).to(buffer.dtype) for part in parts])
        shapes = [part.shape for part in parts]

        def unpack(reduced: torch.futures.Future[list[Tensor]]) -> Tensor:
            # On a GPU this runs on another stream, so it must not touch `parts`, whose memory is reused by then.
            means = reduced.value()[0].split([shape.numel() for shape in shapes])
            for projector, grad, shape, mean in zip(projectors, grads, shapes, means, strict=True):
                if projector:
                    projector.overwrite(backend, grad, mean.view(shape).float())
                else:
                    grad.copy_(mean.view(shape))
            return buffer

        return dist.all_reduce(message, group=group, async_op=True).get_future().then(unpack)

    model.register_comm_hook(galore, reduce_bucket)
    model.register_forward_pre_hook(_refuse_join)


def _refuse_join(model: DistributedDataParallel, _: object) -> None:
    """A process that has joined takes no steps, so it would not know the bases or when they are refreshed."""
    if is_joining(model):
        raise ValueError("low_rank_all_reduce cannot follow DDP's join(); give every process as many batches")


def _strided_like(param: Tensor, view: Tensor) -> Tensor:
    return view.as_strided(param.shape, torch.empty_like(param, device="meta").stride())
