"""Keeping processes together under DDP, FSDP2 and tensor parallelism, none of which sees a projected gradient.

Under DDP the projections are averaged when a backward pass ends. A split weight is opened when the pass enters the
FSDP2 module that it is in, and closed when the pass leaves that, which all processes do in one order. A refresh
cannot wait that long, and processes may reach other weights, in another order. So while a refresh is due they take
turns: each names the weight that it has come to, one of those is refreshed by all, and the others contribute zeros.
A process that has come to one of the job's own collectives names no weight, and goes on once no process names one.
All collectives thus have one order, and ours can use the job's own process groups, with their timeouts.

A weight that was due, and that no process used, goes dormant, or every later pass would take turns for its sake. When
it is used again, its gradient stays whole until the end of the pass, where the other processes learn of it.
"""

import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from altopt import _compat
from altopt.kernels.plan import batches
from altopt.low_rank.exchange import close_all, open_all
from altopt.models.stand_in import Hook, keep_copies_plain, release_copies
from altopt.narrow.ddp import agree_under
from altopt.optim.backward_pass import call_when_backward_ends
from altopt.optim.collectives import with_all_at_once

_NO_WEIGHT = -1
_MESSAGE_VALUES = 1 << 23


Weight = Any
"""A `ProjectedWeight`, whose module imports this one."""


class _Call:
    """One call of an FSDP2 module or of the whole model, as the backward pass comes through it."""

    def __init__(self, weights: list[int], ends_with_the_pass: bool) -> None:
        self.weights, self.ends_with_the_pass, self.was_left = weights, ends_with_the_pass, False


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
        self._takes_part = self._is_sharded = False
        self._by_module: dict[int, list[int]] = {}
        """The split weights of each module that has our hooks, by its id."""
        self._lent_by: dict[int, list[int]] = {}
        self._running_calls, self._entered, self._settled = dict[int, _Call](), list[_Call](), set[int]()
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
        self._weights, self.groups, self.mean, self._takes_part = [], [], None, False

    def __call__(self, module: nn.Module, args: Any, kwargs_or_output: Any, *output: Any) -> None:
        """The hook before and after a `forward`. It runs inside DDP's, so it does not matter when DDP came."""
        if dist.is_available() and dist.is_initialized() and torch.is_grad_enabled() and self._weights:
            self._around_forward(module, output or (args, kwargs_or_output), is_after=bool(output))

    def join_pass(self) -> None:
        if self._takes_part and not self._pass_is_running() and _compat.backward_is_running():
            self._pass_is_running = call_when_backward_ends(self._end_pass)
            needy = {at for at, weight in enumerate(self._weights) if weight.needs_basis}
            self._due, self._dormant = needy - self._dormant, needy & self._dormant
            self._entered, self._settled = [], set()
            own = set(self._by_module.get(id(self._model()), ()))
            for at, weight in enumerate(self._weights):  # A pass that raised has left some open.
                weight.partial, weight.near = None, weight.near if at in own and at not in needy else None
            self.open([self._weights[at] for at in sorted(own)])

    def open(self, weights: Sequence[Weight]) -> None:
        """Gather the bases of those that are split, have bases and lack them here. Every process must call."""
        wanted = [each for each in weights if each.is_split and each.param.requires_grad and not each.needs_basis]
        for batch in _messages([weight for weight in wanted if not weight.is_open]):
            open_all(batch)

    def settle(self, weights: Sequence[Weight]) -> None:
        """Make each weight's sum the mean of all processes'. Every process must call."""
        for batch in _messages([weight for weight in weights if weight.param.requires_grad]):
            self._settle(batch)

    def mean_over_tiles(self, tile_groups: Sequence["dist.ProcessGroup"]) -> Callable[[Tensor], Tensor] | None:
        """`mean`, of a tensor that is also a sum of terms, one from each tile."""
        return _mean_of(self.groups, tile_groups)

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
        if self._is_sharded:
            return self._around_sharded(module, values, is_after) if self._takes_part else None
        if not is_after and (ddp := _compat.running_ddp()) is not None and ddp is not self._ddp():
            agree_under(ddp)
        if is_after:
            self._follow_ddp(_compat.running_ddp())
            # A process that uses no projected weight must take part too, and before it waits for DDP's own messages.
            _on_gradients(values if self.groups else (), self._join_if_accumulating)
        return None

    def _around_sharded(self, module: nn.Module, values: Any, is_after: bool) -> None:
        """FSDP2 gathers and reduces where the backward pass enters and leaves one of its modules, and so do we."""
        if is_after:
            if call := self._running_calls.pop(id(module), None):
                _on_gradients(values, partial(self._enter, call))
            return
        call = self._running_calls[id(module)] = _Call(self._by_module[id(module)], module is self._model())
        _on_gradients(values, partial(self._leave, call))
        for at in self._lent_by.get(id(module), ()):
            self._weights[at].watch_what_is_lent()
        if (
            call.ends_with_the_pass and not _compat.backward_is_running()
        ):  # The fused head projects in its forward pass.
            for at in call.weights:
                self._weights[at].near = None
            with torch.no_grad():
                self.open([self._weights[at] for at in call.weights])

    @_compat.never_traced
    def _join_if_accumulating(self, _: Any) -> None:
        params = self._model().parameters() if self._weights else ()
        nodes = (_compat.accumulator_of(param) for param in params if param.requires_grad)
        if any(_compat.fate_of_gradient(node) == "accumulated" for node in nodes):
            self.join_pass()

    @_compat.never_traced
    @torch.no_grad()
    def _enter(self, call: _Call, _: Any) -> None:
        self._meet()
        if self._weights and not call.was_left and call not in self._entered:
            self._entered.append(call)
            self.open([self._weights[at] for at in call.weights])

    @_compat.never_traced
    @torch.no_grad()
    def _leave(self, call: _Call, _: Any) -> None:
        self._meet()
        call.was_left = not _compat.graph_is_retained()
        if self._weights and call in self._entered and not call.ends_with_the_pass:
            self._entered.remove(call)
            in_use = {at for other in self._entered for at in other.weights}
            self.settle([self._weights[at] for at in call.weights if at not in in_use])
            self._settled.update(set(call.weights) - in_use)

    @torch.no_grad()
    def _meet(self) -> None:
        self.join_pass()
        self.wait_for_turn(None)

    def _follow_mesh(self) -> None:
        """Each split weight belongs to the innermost FSDP2 module that it is in. A tied one belongs to the model."""
        from torch.distributed.fsdp import FSDPModule

        model = self._model()
        self._use_groups(self._weights[0].data_groups)
        self._takes_part = self._is_sharded = self._last_forward_syncs = True  # Averaging again is harmless.
        blocks: list[Any] = [each for each in list(model.modules())[1:] if isinstance(each, FSDPModule)]
        homes = {module: id(block) for block in (model, *blocks) for module in block.modules()}
        self._by_module = {id(block): [] for block in (model, *blocks)}
        self._lent_by = {id(block): [] for block in (model, *blocks)}
        for at, weight in enumerate(self._weights):
            for home in dict.fromkeys(homes[owner()] for owner, _ in weight.owners):
                self._lent_by[home].append(at)
            self._by_module[id(model) if weight.is_tied else home] += [at] * weight.is_split
        for block in blocks:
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
        self.mean, self._takes_part = _mean_of(self.groups), bool(self.groups)

    @_compat.never_traced
    @torch.no_grad()
    def _end_pass(self) -> None:
        for weight in self._weights:
            weight.release_uses()
        self.wait_for_turn(None)
        if self._last_forward_syncs or self._some_forward_syncs:
            self._some_forward_syncs = False
            shared = (each for each in self._weights if each.is_split or self.groups)
            self.settle([each for each in shared if each.number not in self._settled or each.near is not None])

    def _settle(self, weights: list[Weight]) -> None:
        """A weight that no process has used keeps the gradient that it had."""
        own = [[weight.was_used(weight.number in self._dormant), *weight.wishes()] for weight in weights]
        is_usual = all(notes == [True] for notes in own)  # Then this process need not wait to hear the others'.
        flat, device = [note for notes in own for note in notes], weights[0].device
        shares = torch.ones(len(flat), device=device) if is_usual else torch.tensor(flat, device=device)
        shares, means = shares.float(), dict[int, Tensor]()
        awake = [(each, notes[0]) for each, notes in zip(weights, own, strict=True) if each.number not in self._dormant]
        sums = [(weight, is_used) for weight, is_used in awake if not weight.is_split]
        for weight, is_used in sums:
            means[weight.number] = (
                weight.running_sum().values if is_used else shares.new_zeros(weight.geometry.projected_shape)
            )
        self._replace_by_means([*means.values(), shares], device)
        for weight, is_used in sums:
            if is_used:
                del means[weight.number]
        opened = [weight for weight in weights if weight.near is not None]
        means |= dict(zip((weight.number for weight in opened), close_all(opened, self.groups), strict=True))
        heard = iter(flat if is_usual else shares.bool().tolist())
        for weight, notes in zip(weights, own, strict=True):
            is_used, *wishes = itertools.islice(heard, len(notes))
            if not is_used:
                self._dormant |= self._due & {weight.number}
                continue
            if weight.number in means:
                weight.add_to_sum(means[weight.number].to(weight.param.device))
            if weight.number in self._dormant:
                self._dormant.remove(weight.number)
                self._wake(weight)
            weight.grant(wishes)

    def _wake(self, weight: Weight) -> None:
        weight.wake()
        if weight.near is not None:
            weight.add_to_sum(*close_all([weight], self.groups))
        elif not weight.is_split:
            self._replace_by_means([weight.running_sum().values], weight.device)

    def _replace_by_means(self, tensors: list[Tensor], device: torch.device) -> None:
        if mean := self.mean:
            near = [tensor.to(device) for tensor in tensors]
            with_all_at_once(near, mean)
            for tensor, result in zip(tensors, near, strict=True):
                if result is not tensor:
                    tensor.copy_(result)


def _on_gradients(values: Any, hook: Callable[[Tensor], None]) -> None:
    for tensor in _compat.tensors_in(values):
        if tensor.grad_fn is not None:
            tensor.register_hook(hook)


def _messages(weights: list[Weight]) -> list[list[Weight]]:
    return batches(weights, [math.prod(weight.geometry.projected_shape) for weight in weights], _MESSAGE_VALUES)


def _mean_of(
    groups: Sequence["dist.ProcessGroup"], summed_over: Sequence["dist.ProcessGroup"] = ()
) -> Callable[[Tensor], Tensor] | None:
    def mean(tensor: Tensor) -> Tensor:
        tensor = tensor.contiguous().div_(math.prod(group.size() for group in groups))
        for group in (*groups, *summed_over):
            dist.all_reduce(tensor, group=group)
        return tensor

    return mean if groups or summed_over else None
