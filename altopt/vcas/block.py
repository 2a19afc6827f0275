"""A block at whose output samples are dropped from the backward pass."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from altopt import _compat
from altopt.vcas import graph
from altopt.vcas.compact import Compact
from altopt.vcas.discovery import batch_norms, refuse_batch_statistics
from altopt.vcas.plan import Plan, Planner
from altopt.vcas.recompute import Findings, Recomputation
from altopt.vcas.stand_in import VcasStandIn

_CHECKPOINT = functools.partial(checkpoint, use_reentrant=False)
_SMALLEST_COMPACT = 1 << 17
"""Values in a block's input. Below it, a `Compact` gradient's Python costs more than it spares outside the layers."""


class BlockForward(VcasStandIn):
    __slots__ = ("_latest", "_pinned", "batch_norms", "checkpoints", "findings", "index", "path", "planner", "rests")

    def __init__(
        self, module: nn.Module, path: str, index: int, planner: Planner, findings: Findings, checkpoints: bool
    ) -> None:
        super().__init__(module)
        self.path, self.index, self.checkpoints = path, index, checkpoints
        self.planner, self.findings, self.batch_norms = planner, findings, batch_norms(module, path)
        self._pinned: Plan | None = None
        self._latest: Plan | None = None
        self.rests = False
        """Whether it is running with nothing for its layers to do. Asking only this keeps small layers fast."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._pinned or not self.is_on:
            return self.own(*args, **kwargs)
        forward = self.previous or functools.partial(type(self.module).forward, self.module)  # A checkpoint holds it.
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
        if self._pinned or (torch.compiler.is_compiling() and self._yields_to_the_compiler()):
            return self._pinned
        return self.plan()

    def plan(self, tokens: int = 0) -> Plan:
        """A recomputation that the caller's own checkpoint starts follows the latest forward pass."""
        if self._latest and _compat.backward_is_running() and not self.planner.cal_var:
            return self._latest
        return self.planner.plan_of_block(self.index, tokens)

    def run(self, plan: Plan, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `function` with the block's linear layers following `plan`."""
        outer, self._pinned, self.rests = self._pinned, plan, not (plan.row_ratios or plan.probe)
        try:
            return function(*args, **kwargs)
        finally:
            self._pinned, self.rests = outer, False

    def recomputes_all(self, reason: str) -> None:
        """Say, once for each reason, why checkpointing recomputes the dropped samples too."""
        self.findings.log_once(f"VCAS recomputes the whole batch in %s and blocks like it: {reason}", self.path)

    def _yields_to_the_compiler(self) -> bool:
        """An eager block may be slower than a compiled one, whatever sampling saves."""
        return self.planner.adaptive and not self.planner.fixed and self._says_so()

    @_compat.asked_once_for_a_graph
    def _says_so(self) -> bool:
        self.findings.log_once("VCAS leaves %s, and blocks like it, exact for torch.compile", self.path)
        return True

    def _sampled(self, checkpointing: Any, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = _first_tensor(args, kwargs)
        plan = self._pinned or self.plan(0 if given is None else given.shape[:-1].numel())
        checkpoints_itself = vars(self.module).get("gradient_checkpointing")
        if not (plan.row_ratios or plan.probe or checkpointing or checkpoints_itself):
            self._latest = plan
            return self._watched(plan, self.run(plan, forward, *args, **kwargs))
        may_keep_zeros = plan.keep < 1 and not (checkpointing or checkpoints_itself)
        if may_keep_zeros and given is not None and 0 < given.numel() < _SMALLEST_COMPACT:
            plan = plan._replace(share=plan.target(given.shape[0]) / given.shape[0])
        if not plan.probe:
            self._latest = plan
        elif not _compat.backward_is_running():
            plan.probe.end_pass()
        if not torch.is_grad_enabled():
            return self.run(plan, forward, *args, **kwargs)
        if self.batch_norms and (self.planner.sample or plan.probe):
            refuse_batch_statistics(self.batch_norms)

        start, compact = _compat.next_sequence_number(), plan.keep < 1 and plan.share == 1
        if compact and args and given is not None and args[0] is given and given.grad_fn:
            args = (given.view_as(given), *args[1:])  # The branches' gradients meet here, still compact.
        recomputations: list[Recomputation] = []
        if checkpointing:
            output = self._checkpoint(plan, recomputations, checkpointing, functools.partial(forward, **kwargs), *args)
        elif checkpoints_itself and (own := vars(self.module).get(_compat.CHECKPOINT_FUNCTION)):
            try:  # A transformers block hands its forward pass to this function, which the model gave it.
                ours = functools.partial(self._checkpoint, plan, recomputations, own)
                vars(self.module)[_compat.CHECKPOINT_FUNCTION] = ours
                output = self.run(plan, forward, *args, **kwargs)
            finally:
                vars(self.module)[_compat.CHECKPOINT_FUNCTION] = own
        else:
            output = self.run(plan, forward, *args, **kwargs)
        # Samples that stay as zeros need no second draw: it would only bound the work, which zeros do by themselves.
        if not (compact or (plan.keep < 1 and plan.drops) or plan.probe or plan.measures):
            return self._watched(plan, output)
        hidden = self._hidden_states(output)
        if not hidden.requires_grad or not hidden.numel():
            return output
        sampled = recomputations[0].attach(hidden) if len(recomputations) == 1 else None
        if sampled is None:
            compact = compact and hidden.grad_fn is not None and graph.fence(hidden.grad_fn, start)
            sampled = _DropSamples.apply(hidden, self.index, plan, compact)
        make = getattr(type(output), "_make", type(output))
        return self._watched(plan, sampled if isinstance(output, Tensor) else make([sampled, *output[1:]]))

    def _watched(self, plan: Plan, output: Any) -> Any:
        """Return `output`, having arranged that the controller learns of its backward pass."""
        if plan.controller and torch.is_grad_enabled() and plan.controller.needs_a_hook(self.index):
            plan.controller.watch(self._hidden_states(output))
        return output

    def _hidden_states(self, output: Any) -> Tensor:
        hidden = output[0] if isinstance(output, tuple | list) and output else output
        if not isinstance(hidden, Tensor) or hidden.dim() < 2 or hidden.is_nested:
            found = f"a tensor with {hidden.dim()} axes" if isinstance(hidden, Tensor) else f"a {type(hidden).__name__}"
            raise TypeError(
                f"{self.path} returned {found}; a block must return a dense tensor of shape (samples, ..., features), "
                "or a tuple that starts with one"
            )
        return hidden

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
        output = own(planned, *args, **kwargs)
        recomputation.note(self._hidden_states(output))
        if recomputation.output is not None:
            recomputations.append(recomputation)
        return output


def _first_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """A guess at the hidden states, which serves only to judge the block's size."""
    tensors = (each for each in args or kwargs.values() if isinstance(each, Tensor))
    return next((each for each in tensors if each.dim() > 1 and not each.is_nested), None)


class _DropSamples(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, block: int, plan: Plan, compact: bool) -> Tensor:
        ctx.block, ctx.plan, ctx.compact = block, plan, compact
        return hidden.detach()

    @staticmethod
    @_compat.never_traced
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        graph.refuse_double_backward()
        if thinned := ctx.plan.kept_samples(ctx.block, grad, gathers=ctx.compact):
            selection, kept = thinned
            smaller = ctx.compact and selection.kept < selection.size
            grad = Compact(kept, selection) if smaller else selection.scatter(kept)
        return grad, None, None, None
