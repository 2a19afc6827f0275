"""Keeping processes together under DDP and FSDP2, neither of which sees a projected gradient.

Each process keeps a weight's whole projection, and the projections are averaged when a backward pass ends. A refresh
cannot wait that long, and processes may reach other weights, in another order. So while a refresh is due they take
turns: each names the weight that it has come to, one of those is refreshed by all, and the others contribute zeros.
A process that has come to one of the job's own collectives names no weight, and goes on once no process names one.
All collectives thus have one order, and ours can use the job's own process groups, with their timeouts.

A weight that was due, and that no process used, goes dormant, or every later pass would take turns for its sake. When
it is used again, its gradient stays whole until the end of the pass, where the other processes learn of it.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from altopt import _compat
from altopt.kernels.plan import batches
from altopt.low_rank.factors import Gradient, Whole
from altopt.low_rank.geometry import Geometry
from altopt.low_rank.gradient import Projection, projection_of
from altopt.models.stand_in import Hook, keep_copies_plain, release_copies
from altopt.narrow.ddp import agree_under
from altopt.optim.backward_pass import call_when_backward_ends
from altopt.optim.collectives import with_all_at_once

_NO_WEIGHT = -1
_MESSAGE_VALUES = 1 << 23


class Weight(Protocol):
    """What the processes need of a `ProjectedWeight`."""

    param: Any
    is_sharded: bool

    @property
    def geometry(self) -> Geometry: ...
    @property
    def device(self) -> torch.device: ...
    @property
    def needs_basis(self) -> bool: ...
    def follow_sharding(self) -> bool: ...
    def gather_basis(self) -> None: ...
    def renew(self, gradient: Gradient | None) -> None: ...
    def release_uses(self) -> None: ...
    def running_sum(self) -> Projection: ...


class Replicas(Hook):
    """In a single process it does nothing. It holds the model, its weights and its wrapper weakly."""

    def __init__(self, model: nn.Module | None) -> None:
        """Models that an earlier release pickled have one of these as a hook, without a model."""
        self._model: Callable[[], Any] = weakref.ref(model) if model is not None else lambda: None
        self._ddp: Callable[[], Any] = lambda: None
        self._weights: list[Weight] = []
        self._hooks: list[Any] = []
        self._groups: list[dist.ProcessGroup] = []
        self.mean: Callable[[Tensor], Tensor] | None = None
        """Averages a tensor over all processes, and may overwrite it. None in a single process."""
        self._due, self._dormant = set[int](), set[int]()
        self._last_forward_syncs = self._some_forward_syncs = False
        self._pass_is_running: Callable[[], bool] = lambda: False

    def __reduce__(self) -> Any:
        return type(self), (None,)

    def keep_together(self, weights: Sequence[Weight]) -> None:
        self._weights = [weakref.proxy(weight) for weight in weights]
        self._index = {id(weight): index for index, weight in enumerate(weights)}
        self._hook_into(self._model())
        if weights[0].is_sharded:
            self._follow_mesh()

    def release(self) -> None:
        self._release_ddp()
        while self._hooks:
            module, *hooks = self._hooks.pop()
            for hook in hooks:
                hook.remove()
            if module():
                release_copies(module())
        self._weights, self._groups, self.mean = [], [], None

    def __call__(self, module: nn.Module, args: Any, kwargs_or_output: Any, *output: Any) -> None:
        """The hook before and after a `forward`. It runs inside DDP's, so it does not matter when DDP came."""
        if dist.is_available() and dist.is_initialized() and torch.is_grad_enabled() and self._weights:
            self._around_forward(module, output or (args, kwargs_or_output), is_after=bool(output))

    def join_pass(self) -> None:
        if self._groups and not self._pass_is_running() and _compat.backward_is_running():
            self._pass_is_running = call_when_backward_ends(self._end_pass)
            needy = {at for at, weight in enumerate(self._weights) if weight.needs_basis}
            self._due, self._dormant = needy - self._dormant, needy & self._dormant
            for weight in self._weights:
                weight.gather_basis()

    def wait_for_turn(self, weight: Weight | None) -> bool:
        """Help to refresh other weights until all processes turn to this one; with None, until none names a weight.

        Returns False, at once, for a weight that is dormant.
        """
        own = _NO_WEIGHT if weight is None else self._index[id(weight)]
        if own in self._dormant:
            return False
        while self._pass_is_running() and any(self._weights[at].needs_basis for at in self._due):
            turn = torch.full((1,), own, device=self._weights[0].device)
            for group in self._groups:
                dist.all_reduce(turn, dist.ReduceOp.MAX, group=group)
            if (chosen := int(turn)) == own:
                break
            self._weights[chosen].renew(None)
        return True

    def _hook_into(self, module: nn.Module) -> None:
        """Our tensor hooks must come before FSDP2's in the backward pass, so they are the first on its outputs."""
        before = module.register_forward_pre_hook(self, with_kwargs=True)
        after = module.register_forward_hook(self, prepend=True, with_kwargs=True)
        self._hooks.append((weakref.ref(module), before, after))
        keep_copies_plain(module)

    @_compat.never_traced
    def _around_forward(self, module: nn.Module, values: Any, is_after: bool) -> None:
        first = self._weights[0]
        if not is_after and first.follow_sharding():
            for weight in self._weights:
                weight.follow_sharding()
            self._follow_mesh()
        if not is_after and (ddp := _compat.running_ddp()) is not None and ddp is not self._ddp():
            agree_under(ddp)
        if not first.is_sharded and is_after:
            self._follow_ddp(_compat.running_ddp())
        # A process that uses no projected weight must take part too, and before it waits for the job's own messages.
        for tensor in _compat.tensors_in(values) if self._groups and (is_after or first.is_sharded) else ():
            if tensor.grad_fn is not None:
                tensor.register_hook(self._at_boundary)

    @_compat.never_traced
    def _at_boundary(self, _: Any) -> None:
        """FSDP2 gathers and reduces where the backward pass enters and leaves one of its modules."""
        if self._weights and self._weights[0].is_sharded:
            self._meet()
        elif self._weights:
            nodes = (_compat.accumulator_of(param) for param in self._model().parameters() if param.requires_grad)
            if any(_compat.fate_of_gradient(node) == "accumulated" for node in nodes):
                self.join_pass()

    @torch.no_grad()
    def _meet(self) -> None:
        self.join_pass()
        self.wait_for_turn(None)

    def _follow_mesh(self) -> None:
        from torch.distributed.fsdp import FSDPModule

        self._use_groups(self._weights[0].param.device_mesh.get_all_groups())
        self._last_forward_syncs = True  # Averaging again is harmless, and these messages are small.
        blocks: list[Any] = [each for each in list(self._model().modules())[1:] if isinstance(each, FSDPModule)]
        for block in blocks if self._groups else ():
            self._hook_into(block)

    def _follow_ddp(self, ddp: DistributedDataParallel | None) -> None:
        """Take the projected weights out of DDP's buckets, which frees their room there."""
        if ddp is not None and _compat.is_joining(ddp):
            raise RuntimeError("low_rank_backward cannot follow DDP's join(); give every process as many batches")
        self._last_forward_syncs = ddp is not None and ddp.require_backward_grad_sync
        self._some_forward_syncs |= self._last_forward_syncs
        if ddp is None or ddp is self._ddp():
            return
        self._release_ddp()
        hidden = _compat.names_for_ddp(ddp.module, {weight.param for weight in self._weights})
        self._ddp = weakref.ref(ddp)
        hook, state = _compat.communication_hook(ddp) or (allreduce_hook, ddp.process_group)

        @_compat.never_traced
        def send_in_turn(state: Any, bucket: dist.GradBucket) -> Any:
            self._meet()
            return hook(state, bucket)

        # The names are hidden only for the while, since a copy of the wrapper is a plain one.
        ignored, ddp.parameters_to_ignore = ddp.parameters_to_ignore, hidden.union(ddp.parameters_to_ignore)
        _compat.rebuild_reducer(ddp, (send_in_turn, state))
        ddp.parameters_to_ignore = ignored
        self._use_groups([ddp.process_group])

    def _release_ddp(self) -> None:
        if (ddp := self._ddp()) is not None and dist.is_initialized():
            _compat.rebuild_reducer(ddp, _compat.communication_hook(ddp))
        self._ddp = lambda: None

    def _use_groups(self, groups: Sequence["dist.ProcessGroup"]) -> None:
        self._groups = groups = [group for group in groups if group.size() > 1]

        def mean(tensor: Tensor) -> Tensor:
            tensor = tensor.contiguous().div_(math.prod(group.size() for group in groups))
            for group in groups:
                dist.all_reduce(tensor, group=group)
            return tensor

        self.mean = mean if groups else None

    @_compat.never_traced
    @torch.no_grad()
    def _end_pass(self) -> None:
        for weight in self._weights:
            weight.release_uses()
        self.wait_for_turn(None)
        if self._last_forward_syncs or self._some_forward_syncs:
            self._some_forward_syncs = False
            trained = [at for at, weight in enumerate(self._weights) if weight.param.requires_grad]
            sizes = [math.prod(self._weights[at].geometry.projected_shape) for at in trained]
            for batch in batches(trained, sizes, _MESSAGE_VALUES):
                self._average(batch)

    def _average(self, indices: list[int]) -> None:
        """A weight that no process has used keeps the gradient that it had."""
        sums = [self._own_sum(index) for index in indices]
        shares = torch.ones(len(sums), dtype=torch.float32, device=self._weights[0].param.device)
        values = []
        for index, own, share in zip(indices, sums, shares, strict=True):
            shape = (0,) if index in self._dormant else self._weights[index].geometry.projected_shape
            values.append(own.values if own and index not in self._dormant else shares.new_zeros(shape))
            if not own:
                share.zero_()
        self._replace_by_means([*values, shares])
        used = sums if all(sums) else shares.tolist()  # Only a process that left a weight out waits for the device.
        for index, own, mean, is_used in zip(indices, sums, values, used, strict=True):
            weight = self._weights[index]
            if not is_used:
                self._dormant |= self._due & {index}
            elif index in self._dormant:
                self._dormant.remove(index)
                weight.renew(Whole(own.unprojected) if own and own.unprojected is not None else None)
                self._replace_by_means([weight.running_sum().values])
            elif not own:
                weight.running_sum().values += mean

    def _own_sum(self, index: int) -> Projection | None:
        """None if this process has not used the weight."""
        weight = self._weights[index]
        projection = projection_of(weight.param.grad)
        if not projection or (index in self._dormant and projection.unprojected is None):
            return None
        return weight.running_sum()

    def _replace_by_means(self, tensors: list[Tensor]) -> None:
        mean, device = self.mean, self._weights[0].device
        assert mean is not None
        with_all_at_once(tensors, lambda flat: mean(flat.to(device)).to(flat.device))
