"""A block at whose output samples are dropped from the backward pass."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from altopt._compat import (
    CHECKPOINT_FUNCTION,
    asked_once_for_a_graph,
    backward_is_running,
    never_traced,
    next_sequence_number,
)
from altopt.vcas import graph
from altopt.vcas.compact import Compact
from altopt.vcas.discovery import batch_norms, refuse_batch_statistics
from altopt.vcas.plan import Plan, Planner
from altopt.vcas.recompute import Findings, Recomputation, random_state

_CHECKPOINT = functools.partial(checkpoint, use_reentrant=False)
_SMALLEST_COMPACT = 1 << 17
"""Values in a block's input. Below it, a `Compact` gradient's Python costs more than it spares outside the layers."""


class BlockForward:
    """Stands in for a block's `forward`."""

    def __init__(
        self, module: nn.Module, name: str, index: int, planner: Planner, findings: Findings, checkpoints: bool
    ) -> None:
        self.module, self.name, self.index, self.checkpoints = module, name, index, checkpoints
        self.planner, self.findings = planner, findings
        self.previous = vars(module).get("forward")
        self.batch_norms = batch_norms(module, name)
        self._pinned: Plan | None = None
        self._latest: Plan | None = None
        self.rests = False
        """Whether it is running with nothing for its layers to do. Asking only this keeps small layers fast."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = self.previous or functools.partial(type(self.module).forward, self.module)
        if self._pinned:
            return forward(*args, **kwargs)
        return self.sampled(_CHECKPOINT if self.checkpoints else None, forward, *args, **kwargs)

    def sampled(self, checkpointing: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call `forward`, under the function `checkpointing` if there is one, with a sampled backward pass."""
        if not torch.compiler.is_compiling():
            return self._sampled(checkpointing, forward, args, kwargs)
        if self._yields_to_the_compiler():
            return checkpointing(forward, *args, **kwargs) if checkpointing else forward(*args, **kwargs)
        # The sampling reads autograd's graph, which a compiled block does not have.
        return torch.compiler.disable(self._sampled)(checkpointing, forward, args, kwargs)

    def plan_of_layer(self) -> Plan | None:
        if self._pinned:
            return self._pinned
        return None if torch.compiler.is_compiling() and self._yields_to_the_compiler() else self.plan()

    def plan(self, tokens: int = 0) -> Plan:
        """A recomputation that the caller's own checkpoint starts follows the latest forward pass."""
        if self._pinned:
            return self._pinned
        if self._latest and backward_is_running() and not self.planner.cal_var:
            return self._latest
        return self.planner.plan_of_block(self.index, tokens)

    def run(self, plan: Plan, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `function` with the block's linear layers following `plan`."""
        outer, self._pinned = self._pinned, plan
        try:
            return function(*args, **kwargs)
        finally:
            self._pinned = outer

    def recomputes_all(self, reason: str) -> None:
        """Say, once for each reason, why checkpointing recomputes the dropped samples too."""
        self.findings.log_once(f"VCAS recomputes the whole batch in %s and blocks like it: {reason}", self.name)

    def _yields_to_the_compiler(self) -> bool:
        """An eager block may be slower than a compiled one, whatever sampling saves."""
        return self.planner.adaptive and not self.planner.fixed and self._says_so()

    @asked_once_for_a_graph
    def _says_so(self) -> bool:
        self.findings.log_once(
            "VCAS leaves %s, and blocks like it, exact, so that torch.compile can have them", self.name
        )
        return True

    def _sampled(self, checkpointing: Any, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = _first_tensor(args, kwargs)
        plan = self.plan(0 if given is None else given.shape[:-1].numel())
        checkpoints_itself = vars(self.module).get("gradient_checkpointing")
        if not (plan.row_ratios or plan.probe or checkpointing or checkpoints_itself):
            return self._rest(plan, forward, args, kwargs)
        may_keep_zeros = plan.keep < 1 and not (checkpointing or checkpoints_itself)
        if may_keep_zeros and given is not None and 0 < given.numel() < _SMALLEST_COMPACT:
            plan = plan._replace(share=plan.target(given.shape[0]) / given.shape[0])
        if not plan.probe:
            self._latest = plan
        elif not backward_is_running():
            plan.probe.end_pass()
        if not torch.is_grad_enabled():
            return self.run(plan, forward, *args, **kwargs)
        if self.batch_norms and (self.planner.sample or plan.probe):
            refuse_batch_statistics(self.batch_norms)

        start, compact = next_sequence_number(), plan.keep < 1 and plan.share == 1
        if compact and args and given is not None and args[0] is given and given.grad_fn:
            args = (given.view_as(given), *args[1:])  # The branches' gradients meet here, still compact.
        recomputations: list[Recomputation] = []
        if checkpointing:
            output = self._checkpoint(plan, recomputations, checkpointing, functools.partial(forward, **kwargs), *args)
        elif checkpoints_itself:
            with self._taking_over_checkpoints(plan, recomputations):
                output = self.run(plan, forward, *args, **kwargs)
        else:
            output = self.run(plan, forward, *args, **kwargs)
        # Samples that stay as zeros need no second draw: it would only bound the work, which zeros do by themselves.
        draws = compact or (plan.keep < 1 and plan.drops) or plan.probe or plan.measures
        needs_a_hook = plan.controller and plan.controller.needs_a_hook(self.index)
        if not (draws or needs_a_hook):
            return output

        hidden = self._hidden_states(output)
        if not hidden.requires_grad or not hidden.numel():
            return output
        if not draws:
            assert plan.controller is not None
            plan.controller.watch(hidden)
            return output
        sampled = recomputations[0].attach(hidden) if len(recomputations) == 1 else None
        if sampled is None:
            compact = compact and hidden.grad_fn is not None and graph.fence(hidden.grad_fn, start)
            sampled = _DropSamples.apply(hidden, self.index, plan, compact)
        if plan.controller and needs_a_hook:
            plan.controller.watch(sampled)
        if isinstance(output, Tensor):
            return sampled
        return getattr(type(output), "_make", type(output))([sampled, *output[1:]])

    def _rest(self, plan: Plan, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._latest = self._pinned = plan
        self.rests = True
        try:
            output = forward(*args, **kwargs)
        finally:
            self._pinned, self.rests = None, False
        if plan.controller and torch.is_grad_enabled() and plan.controller.needs_a_hook(self.index):  # noqa: SIM102
            if (hidden := self._hidden_states(output)).requires_grad:
                plan.controller.watch(hidden)
        return output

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
        if name not in attributes:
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
        plan = plan._replace(replayed=True, share=1.0)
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


def _first_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """It is taken for the hidden states, only to judge the block's size."""
    for each in args or kwargs.values():
        if isinstance(each, Tensor) and each.dim() > 1 and not each.is_nested:
            return each
    return None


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
        norms = plan.sample_norms(ctx.block, grad)
        if (target := plan.target(len(grad))) < len(grad):
            selection, kept = plan.sampler.keep_samples(grad, norms, target)
            smaller = ctx.compact and selection.kept < selection.size
            grad = Compact(kept, selection) if smaller else selection.scatter(kept)
        return grad, None, None, None
