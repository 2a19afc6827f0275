"""Keeping processes together under DDP and FSDP2, neither of which sees a projected gradient.

Each process keeps a weight's whole projection, and the projections are averaged when a backward pass ends. A refresh
cannot wait that long, and processes may reach other weights, in another order. So each names the weight it has come
to, one of those is refreshed by all, and those that did not name it contribute zeros.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from altopt import _compat
from altopt.galore.geometry import Geometry
from altopt.galore.low_rank_gradient import Projection, projection_of
from altopt.kernels.plan import batches
from altopt.low_rank.factors import Gradient, unused
from altopt.optim.backward_pass import call_when_backward_ends
from altopt.optim.collectives import sum_whole

_AT_THE_END = -1
_MESSAGE_VALUES = 1 << 23


class Weight(Protocol):
    """What the processes need of a `LowRankWeight`."""

    param: Tensor
    geometry: Geometry
    is_sharded: bool

    @property
    def needs_basis(self) -> bool: ...

    def renew(self, gradient: Gradient) -> None: ...

    def running_sum(self) -> Projection: ...


class Replicas:
    """In a single process it does nothing."""

    def __init__(self, model: nn.Module) -> None:
        self.weights: Sequence[Weight] = ()
        self._model = model
        self._ddp: DistributedDataParallel | None = None
        self._hidden_names: set[str] = set()
        self._group: dist.ProcessGroup | None = None
        self._last_forward_syncs = self._some_forward_syncs = False
        self._pass_is_running: Callable[[], bool] = lambda: False

    def __reduce__(self) -> Any:
        """A copy of the model gets a hook that does nothing."""
        return type(self), (None,)

    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        """The model's forward hook. It runs inside DDP's `forward`, so it does not matter when DDP came."""
        if dist.is_available() and dist.is_initialized() and torch.is_grad_enabled() and self.weights:
            self._after_forward(output)

    @property
    def are_many(self) -> bool:
        return self._group is not None

    def follow_mesh(self, mesh: Any) -> None:
        self._open_group(sorted(mesh.mesh.flatten().tolist()), mesh.get_group(0))
        self._last_forward_syncs = True  # Averaging again is harmless, and these messages are small.

    def release(self) -> None:
        if self._ddp is not None and dist.is_initialized():
            self._ddp.parameters_to_ignore -= self._hidden_names
            _compat.rebuild_reducer(self._ddp)
        if self._group is not None and dist.is_initialized():
            dist.destroy_process_group(self._group)
        self._ddp = self._group = None

    def join_pass(self) -> None:
        if self._group is not None and _compat.backward_is_running() and not self._pass_is_running():
            self._pass_is_running = call_when_backward_ends(self._end_pass)

    def mean(self, tensor: Tensor) -> Tensor:
        """It may overwrite `tensor`."""
        if self._group is not None:
            dist.all_reduce(tensor := tensor.contiguous().div_(self._group.size()), group=self._group)
        return tensor

    def wait_for_turn(self, weight: Weight | None) -> None:
        """Help to refresh other weights until all processes turn to this one; with None, until all have finished."""
        own = _AT_THE_END if weight is None else self.weights.index(weight)
        while self._group is not None and (weight or any(each.needs_basis for each in self.weights)):
            turn = torch.tensor([own], device=self.weights[0].param.device)
            dist.all_reduce(turn, dist.ReduceOp.MAX, group=self._group)
            if (chosen := int(turn)) == own:
                return
            self.weights[chosen].renew(unused(self.weights[chosen].param))

    @_compat.never_traced
    def _after_forward(self, output: Any) -> None:
        if self.weights[0].is_sharded:
            return
        ddp = _compat.running_ddp()
        if ddp is not None and ddp is not self._ddp:
            self._follow_ddp(ddp)
        if ddp is not None and _compat.is_joining(ddp):
            raise RuntimeError("low_rank_backward cannot follow DDP's join(); give every process as many batches")
        self._last_forward_syncs = ddp is not None and ddp.require_backward_grad_sync
        self._some_forward_syncs |= self._last_forward_syncs
        # A process that uses no projected weight must take part too, and before it waits for DDP's own messages.
        for tensor in _compat.tensors_in(output) if self._group is not None else ():
            if tensor.grad_fn is not None:
                tensor.register_hook(self._on_output_gradient)

    def _on_output_gradient(self, _: Tensor) -> None:
        nodes = (_compat.accumulator_of(param) for param in self._model.parameters() if param.requires_grad)
        if any(_compat.fate_of_gradient(node) == "accumulated" for node in nodes):
            self.join_pass()

    def _follow_ddp(self, ddp: DistributedDataParallel) -> None:
        """Take the projected weights out of its buckets, which frees their room there."""
        self.release()
        params = {weight.param for weight in self.weights}
        # DDP spells the name of a parameter of the top module with a leading dot in one place, and without in another.
        self._hidden_names = {
            spelling
            for path, module in ddp.module.named_modules(remove_duplicate=False)
            for name, param in module.named_parameters(recurse=False, remove_duplicate=False)
            for spelling in (f"{path}.{name}", f"{path}.{name}".lstrip("."))
            if param in params
        } - ddp.parameters_to_ignore
        ddp.parameters_to_ignore |= self._hidden_names
        self._ddp = ddp
        _compat.rebuild_reducer(ddp)
        self._open_group(dist.get_process_group_ranks(ddp.process_group), ddp.process_group)

    def _open_group(self, ranks: list[int], like: "dist.ProcessGroup") -> None:
        """A group of its own, since these messages fall between DDP's in no fixed order."""
        if len(ranks) > 1:
            is_part = len(ranks) < dist.get_world_size()
            self._group = dist.new_group(ranks, backend=dist.get_backend(like), use_local_synchronization=is_part)

    @_compat.never_traced
    @torch.no_grad()
    def _end_pass(self) -> None:
        self.wait_for_turn(None)
        if self._last_forward_syncs or self._some_forward_syncs:
            self._some_forward_syncs = False
            sizes = [torch.Size(weight.geometry.moment_shape).numel() for weight in self.weights]
            for batch in batches(self.weights, sizes, _MESSAGE_VALUES):
                self._average(batch)

    def _average(self, weights: list[Weight]) -> None:
        """A weight that no process has used keeps the gradient that it had."""
        assert self._group is not None
        used = [projection_of(weight.param.grad) is not None for weight in weights]
        shares = torch.ones(len(weights), dtype=torch.float32, device=weights[0].param.device)
        values = []
        for at, weight in enumerate(weights):
            values.append(weight.running_sum().values if used[at] else shares.new_zeros(weight.geometry.moment_shape))
            if not used[at]:
                shares[at] = 0
        sum_whole(self._group, [*values, shares], self._group.size())
        for at, share in enumerate([] if all(used) else shares.tolist()):
            if share and not used[at]:
                weights[at].running_sum().values += values[at]
