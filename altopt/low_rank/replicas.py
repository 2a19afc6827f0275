"""Keeping processes together under DDP, FSDP2 and tensor parallelism, none of which sees a projected gradient.

Under DDP the projections are averaged when a backward pass ends. Under FSDP2, `blocks.py` says when. A refresh
cannot wait that long, and processes may reach other weights, in another order. So while a refresh is due they take
turns: each names the weight that it has come to, one of those is refreshed by all, and the others contribute zeros.
A process that has come to one of the job's own collectives names no weight, and goes on once no process names one.
All collectives thus have one order, and ours can use the job's own process groups, with their timeouts.

A weight that was due, and that no process used, goes dormant, or every later pass would take turns for its sake. When
it is used again, its gradient stays whole until the end of the pass, where the other processes learn of it.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from altopt import _compat
from altopt.low_rank.blocks import Blocks, on_gradients, sharded_modules_in
from altopt.low_rank.exchange import Weight, average, in_messages, mean_over
from altopt.models.stand_in import Hook, keep_copies_plain, release_copies
from altopt.narrow.ddp import agree_under
from altopt.optim.backward_pass import call_when_backward_ends

_NO_WEIGHT = -1


class Replicas(Hook):
    """In a single process it does nothing. It holds the model, its weights and its wrapper weakly."""

    def __init__(self, model: nn.Module | None) -> None:
        """Models that an earlier release pickled have one of these as a hook, without a model."""
        self._model: Callable[[], Any] = weakref.ref(model) if model is not None else lambda: None
        self._ddp: Callable[[], Any] = lambda: None
        self._weights: list[Weight] = []
        self._hooks: list[Any] = []
        self.groups: list[dist.ProcessGroup] = []
        """The processes along these have other data."""
        self._blocks: Blocks | None = None
        self.mean: Callable[[Tensor], Tensor] | None = None
        """Averages a tensor over all processes, and may overwrite it. None in a single process."""
        self._due, self._dormant = set[int](), set[int]()
        self._last_forward_syncs = self._some_forward_syncs = False
        self._pass_is_running: Callable[[], bool] = lambda: False

    def __reduce__(self) -> Any:
        return type(self), (None,)

    def keep_together(self, weights: Sequence[Weight]) -> None:
        self._weights = [weakref.proxy(weight) for weight in weights]
        for number, weight in enumerate(weights):
            weight.number = number
        self._hook_into(self._model())
        if any(weight.is_sharded for weight in weights):
            self._follow_mesh()

    def release(self) -> None:
        self._release_ddp()
        while self._hooks:
            module, *hooks = self._hooks.pop()
            for hook in hooks:
                hook.remove()
            if module():
                release_copies(module())
        if self._blocks:
            self._blocks.release()
        self._weights, self.groups, self.mean, self._blocks = [], [], None, None

    def __call__(self, module: nn.Module, args: Any, kwargs_or_output: Any, *output: Any) -> None:
        """The hook before and after a `forward`. It runs inside DDP's, so it does not matter when DDP came."""
        if dist.is_available() and dist.is_initialized() and torch.is_grad_enabled() and self._weights:
            self._around_forward(module, output or (args, kwargs_or_output), is_after=bool(output))

    @property
    def is_shared(self) -> bool:
        """Whether other processes have a part in the weights or their gradients."""
        return bool(self.groups or self._blocks)

    def join_pass(self) -> None:
        if self.is_shared and not self._pass_is_running() and _compat.backward_is_running():
            self._pass_is_running = call_when_backward_ends(self._end_pass)
            needy = {at for at, weight in enumerate(self._weights) if weight.needs_basis}
            self._due, self._dormant = needy - self._dormant, needy & self._dormant
            if self._blocks:
                self._blocks.begin_pass()

    def settle(self, weights: Sequence[Weight]) -> None:
        """Make each weight's sum the mean of all processes'. Every process must call."""
        for batch in in_messages([weight for weight in weights if weight.param.requires_grad]):
            for weight, (is_used, *wishes) in zip(batch, average(batch, self._dormant, self.groups), strict=True):
                if not is_used:
                    self._dormant |= self._due & {weight.number}
                    continue
                if weight.number in self._dormant:
                    self._dormant.remove(weight.number)
                    weight.wake()
                    average([weight], (), self.groups)
                weight.grant(wishes)

    def wait_for_turn(self, weight: Weight | None) -> bool:
        """Help to refresh other weights until all processes turn to this one; with None, until none names a weight.

        Returns False, at once, for a weight that is dormant.
        """
        own = _NO_WEIGHT if weight is None else weight.number
        if own in self._dormant:
            return False
        while self.groups and self._pass_is_running() and any(self._weights[at].needs_basis for at in self._due):
            turn = torch.full((1,), own, device=self._weights[0].device)
            for group in self.groups:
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
        if not is_after and self._weights[0].follow_sharding():
            for weight in self._weights:
                weight.follow_sharding()
            self._follow_mesh()
        if blocks := self._blocks:
            return blocks.after_forward(module, values) if is_after else blocks.before_forward(module, values)
        if not is_after and (ddp := _compat.running_ddp()) is not None and ddp is not self._ddp():
            agree_under(ddp)
        if is_after:
            self._follow_ddp(_compat.running_ddp())
            # A process that uses no projected weight must take part too, and before it waits for DDP's own messages.
            on_gradients(values if self.groups else (), self._join_if_accumulating)
        return None

    @_compat.never_traced
    def _join_if_accumulating(self, _: Any) -> None:
        params = self._model().parameters() if self._weights else ()
        nodes = (_compat.accumulator_of(param) for param in params if param.requires_grad)
        if any(_compat.fate_of_gradient(node) == "accumulated" for node in nodes):
            self.join_pass()

    @torch.no_grad()
    def _meet(self) -> None:
        self.join_pass()
        self.wait_for_turn(None)

    def _follow_mesh(self) -> None:
        self._use_groups(self._weights[0].data_groups)
        self._last_forward_syncs = True  # Averaging again is harmless.
        self._blocks = Blocks(self._model(), self._weights, self._meet, self.settle)
        for block in sharded_modules_in(self._model()):
            if block is not self._model():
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
        self.groups = [group for group in groups if group.size() > 1]
        self.mean = mean_over(self.groups)

    @_compat.never_traced
    @torch.no_grad()
    def _end_pass(self) -> None:
        for weight in self._weights:
            weight.release_uses()
        self.wait_for_turn(None)
        if self._last_forward_syncs or self._some_forward_syncs:
            self._some_forward_syncs = False
            shared = (each for each in self._weights if each.is_split or self.groups)
            self.settle([each for each in shared if not (self._blocks and self._blocks.has_settled(each))])
