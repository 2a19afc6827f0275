"""A block at whose output samples are dropped from the backward pass."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from altopt._compat import CHECKPOINT_FUNCTION, backward_is_running, never_traced, next_sequence_number
from altopt.vcas import graph
from altopt.vcas.compact import Compact
from altopt.vcas.discovery import batch_norms, refuse_batch_statistics
from altopt.vcas.plan import Plan
from altopt.vcas.recompute import Recomputation, random_state
from altopt.vcas.scheme import VcasSampleScheme

logger = logging.getLogger("altopt.vcas")


class BlockForward:
    """Stands in for a block's `forward`."""

    def __init__(self, module: nn.Module, name: str, index: int, scheme: VcasSampleScheme, checkpoints: bool) -> None:
        self.module, self.name, self.index, self.scheme, self.checkpoints = module, name, index, scheme, checkpoints
        self.previous = vars(module).get("forward")
        self.batch_norms = batch_norms(module, name)
        self._pinned: Plan | None = None
        self._latest: Plan | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = self.previous or functools.partial(type(self.module).forward, self.module)
        if self._pinned:
            return forward(*args, **kwargs)
        return self.sampled(checkpoint if self.checkpoints else None, forward, *args, **kwargs)

    def sampled(self, checkpointing: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call `forward`, under the function `checkpointing` if there is one, with a sampled backward pass."""
        # The sampling reads autograd's graph, which a compiled block does not have.
        call = torch.compiler.disable(self._sampled) if torch.compiler.is_compiling() else self._sampled
        return call(checkpointing, forward, args, kwargs)

    def plan(self) -> Plan:
        """A recomputation that the caller's own checkpoint starts follows the latest forward pass."""
        if self._pinned:
            return self._pinned
        if self._latest and backward_is_running() and not self.scheme.cal_var:
            return self._latest
        return self.scheme._plan(self.index)

    def run(self, plan: Plan, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `function` with the block's linear layers following `plan`."""
        outer, self._pinned = self._pinned, plan
        try:
            return function(*args, **kwargs)
        finally:
            self._pinned = outer

    def recomputes_all(self, reason: str) -> None:
        """Say, once for each reason, why checkpointing recomputes the dropped samples too."""
        if reason not in self.scheme._logged:
            self.scheme._logged.add(reason)
            logger.warning("VCAS recomputes the whole batch in %s and blocks like it: %s", self.name, reason)

    def _sampled(self, checkpointing: Any, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        plan = self.plan()
        if not plan.probe:
            self._latest = plan
        elif not backward_is_running():
            plan.probe.end_pass()
        if not torch.is_grad_enabled():
            return self.run(plan, forward, *args, **kwargs)
        if self.scheme.sample or plan.probe:
            refuse_batch_statistics(self.batch_norms)

        start = next_sequence_number()
        if plan.keep < 1 and args and isinstance(args[0], Tensor) and args[0].grad_fn and not args[0].is_nested:
            args = (args[0].view_as(args[0]), *args[1:])  # The branches' gradients meet here, still compact.
        recomputations: list[Recomputation] = []
        if checkpointing:
            output = self._checkpoint(plan, recomputations, checkpointing, functools.partial(forward, **kwargs), *args)
        else:
            with self._taking_over_checkpoints(plan, recomputations):
                output = self.run(plan, forward, *args, **kwargs)
        if plan.keep == 1 and not plan.probe:
            return output

        hidden = self._hidden_states(output)
        if not hidden.requires_grad or not hidden.numel():
            return output
        sampled = recomputations[0].attach(hidden) if len(recomputations) == 1 else None
        if sampled is None:
            compact = plan.keep < 1 and hidden.grad_fn is not None and graph.fence(hidden.grad_fn, start)
            sampled = _DropSamples.apply(hidden, self.index, plan, compact)
        if isinstance(output, Tensor):
            return sampled
        return getattr(type(output), "_make", type(output))([sampled, *output[1:]])

    def _hidden_states(self, output: Any) -> Tensor:
        hidden = output[0] if isinstance(output, tuple | list) and output else output
        if not isinstance(hidden, Tensor) or hidden.dim() < 2 or hidden.is_nested:
            found = f"a tensor with {hidden.dim()} axes" if isinstance(hidden, Tensor) else f"a {type(hidden).__name__}"
            raise TypeError(
                f"{self.name} returned {found}; a block must return a dense tensor of shape (samples, ..., features), "
                "or a tuple that starts with one"
            )
        return hidden

    @contextlib.contextmanager
    def _taking_over_checkpoints(self, plan: Plan, recomputations: list[Recomputation]) -> Iterator[None]:
        """A transformers block hands its forward pass to a function that the model gave it."""
        attributes, name = vars(self.module), CHECKPOINT_FUNCTION
        if not attributes.get("gradient_checkpointing") or name not in attributes:
            yield
            return
        own = attributes[name]
        attributes[name] = functools.partial(self._checkpoint, plan, recomputations, own)
        try:
            yield
        finally:
            attributes[name] = own

    def _checkpoint(
        self, plan: Plan, recomputations: list[Recomputation], own: Any, function: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        plan = plan._replace(replayed=True)
        planned = functools.partial(self.run, plan, function)
        if getattr(own, "func", own) is not checkpoint or "context_fn" in getattr(own, "keywords", ()):
            if plan.keep < 1:
                self.recomputes_all("it has a checkpointing function of its own, for example to offload")
            return own(planned, *args, **kwargs)
        if plan.keep < 1 or plan.probe or self.checkpoints:
            kwargs["use_reentrant"] = False  # The reentrant kind hides the block's graph.
        if plan.keep == 1:
            return own(planned, *args, **kwargs)

        recomputation = Recomputation(self, plan, function, args)
        before = random_state(recomputation.device)
        output = own(planned, *args, **kwargs)
        if not torch.equal(before, random_state(recomputation.device)):
            self.recomputes_all("its dropout masks depend on each sample's place in the batch")
        elif recomputation.may_return(self._hidden_states(output)):
            recomputations.append(recomputation)
        return output


class _DropSamples(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, block: int, plan: Plan, compact: bool) -> Tensor:
        ctx.block, ctx.plan, ctx.compact = block, plan, compact
        return hidden.detach()

    @staticmethod
    @never_traced
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        graph.refuse_double_backward()
        plan: Plan = ctx.plan
        if plan.probe and not plan.row_ratios:
            plan.probe.record_block(ctx.block, plan.sampler.sample_norms(grad))
        if (target := plan.target(len(grad))) < len(grad):
            selection, kept = plan.sampler.keep_samples(grad, target)
            smaller = ctx.compact and selection.kept < selection.size
            grad = Compact(kept, selection) if smaller else selection.scatter(kept)
        return grad, None, None, None
