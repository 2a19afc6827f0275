"""Gradient checkpointing that recomputes only the kept samples.

The forward pass is torch's ordinary checkpoint, so whatever else reads the block's insides (a router's auxiliary loss)
keeps its gradient. Only the block's output is cut from that graph and given the backward pass here.
"""

import functools
import logging
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge

from altopt import _compat
from altopt.vcas import graph
from altopt.vcas.isolation import torch_generators
from altopt.vcas.plan import Plan
from altopt.vcas.selection import Selection

_FINGERPRINT_SIZE = 1024
_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device)


class Findings:
    """What a model's blocks have learnt of themselves."""

    def __init__(self) -> None:
        self.splits_by_sample: dict[Any, bool] = {}
        self._logged: set[str] = set()

    def log_once(self, message: str, block: str) -> None:
        if message not in self._logged:
            self._logged.add(message)
            logging.getLogger("altopt.vcas").warning(message, block)


class Block(Protocol):
    """What a recomputation needs of the block that makes it."""

    index: int
    findings: Findings

    @property
    def module(self) -> nn.Module: ...

    def run(self, plan: Plan, function: Any, /, *args: Any, **kwargs: Any) -> Any: ...

    def recomputes_all(self, reason: str) -> None: ...


class Recomputation:
    """One call of a block. It is built just before the block runs."""

    def __init__(self, block: Block, plan: Plan, function: Any, args: tuple[Any, ...]) -> None:
        self.block, self.plan, self.start = block, plan, _compat.next_sequence_number()
        kwargs = {}
        if isinstance(function, functools.partial):
            function, kwargs = functools.partial(function.func, *function.args), function.keywords
        self.function = function
        leaves, self.structure = _compat.tree_flatten((args, kwargs))
        self.tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        self.constants = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self.versions = list(map(_compat.version_of, self.tensors))
        self.devices = {each.device for each in (*self.tensors, *block.module.parameters())}
        self.generators = torch_generators(self.devices)
        self.kind = kind = self.tensors[0].device.type if self.tensors else "cpu"
        self.autocast = {"enabled": torch.is_autocast_enabled(kind), "dtype": torch.get_autocast_dtype(kind)}
        self.parameters: dict[str, Tensor] = {}
        self.needed: tuple[bool, ...] = ()  # Which of the tensors, and then the parameters, need a gradient.
        self.output: Tensor | None = None

    def note(self, hidden: Tensor) -> None:
        """Take the checkpointed function's result, if it depends on the arguments and the block's parameters alone."""
        if hidden.grad_fn is not None and hidden.numel():
            if reason := self._obstacle(hidden.grad_fn):
                self.block.recomputes_all(reason)
            else:
                self.output = hidden

    def _obstacle(self, root: Node) -> str | None:
        if not all(map(torch.equal, self.generators.values(), torch_generators(self.devices).values())):
            return "its dropout masks depend on each sample's place in the batch"
        if not all(leaf is Tensor or isinstance(leaf, _CONSTANTS) for leaf in self.constants):
            return "it takes an object, such as a cache, that cannot be split by sample"
        if self.versions != list(map(_compat.version_of, self.tensors)):
            return "it changes an argument in place"
        sources = {node for node in graph.walk(root, self._made) if not self._made(node)}
        for name, parameter in self.block.module.named_parameters():
            if parameter.requires_grad and (node := get_gradient_edge(parameter).node) in sources:
                self.parameters[name] = parameter
                sources.remove(node)
        given = [each for each in (*self.tensors, self.plan.anchor) if each is not None and each.requires_grad]
        if sources - {get_gradient_edge(each).node for each in given}:
            return "it reads a trainable tensor that is neither its argument nor its parameter"
        return None

    def _made(self, node: Node) -> bool:
        return _compat.sequence_number(node) >= self.start and not hasattr(node, "variable")

    def attach(self, hidden: Tensor) -> Tensor | None:
        """`hidden` with the new backward pass, or None if it is not what the checkpointed function returned."""
        output, tensors, self.output, self.tensors = self.output, self.tensors, None, []
        if hidden is not output:
            self.block.recomputes_all("only a part of it is checkpointed")
            return None
        return _Recompute.apply(self, [hidden.detach()], self.plan.anchor, *tensors, *self.parameters.values())

    def gradients(self, saved: Sequence[Tensor], fingerprint: Tensor, grad: Tensor) -> list[Tensor | None]:
        """The gradients of the tensor arguments and then of the parameters, which `saved` holds in that order."""
        size, count = len(grad), len(saved) - len(self.parameters)
        if (thinned := self.plan.kept_samples(self.block.index, grad)) is None:
            return self._backward(*self._replay(saved, self.plan), grad)
        selection, kept = thinned

        # A guess, which the first use checks: an argument is per sample if its first axis is as long as the batch.
        split = [index < count and each.shape[:1] == (size,) for index, each in enumerate(saved)]
        shapes = tuple(tuple((n == size, n == 1) for n in each.shape) for each in saved[:count])
        verdicts, case = self.block.findings.splits_by_sample, (self.block.index, shapes)
        if selection.kept < size and verdicts.get(case, True):
            inputs = [selection.gather(each) if part else each for each, part in zip(saved, split, strict=True)]
            plan = self.plan._replace(survivors=selection.survivors)
            if grad.is_cpu or case not in verdicts:  # The comparison would stall a GPU.
                replayed = self._checked_replay(inputs, plan, selection, fingerprint)
            else:
                replayed = self._replay(inputs, plan)
            verdicts[case] = replayed is not None
            if replayed is not None:
                grads = zip(self._backward(*replayed, kept), split, strict=True)
                return [selection.scatter(each) if part and each is not None else each for each, part in grads]
        return self._backward(*self._replay(saved, self.plan), selection.scatter(kept))

    def _checked_replay(
        self, inputs: Sequence[Tensor], plan: Plan, selection: Selection, fingerprint: Tensor
    ) -> tuple[Tensor, list[Tensor]] | None:
        try:
            output, leaves = self._replay(inputs, plan)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            self.block.recomputes_all(f"it does not run on a part of the batch ({type(error).__name__})")
            return None
        expected, found = selection.gather(fingerprint), _fingerprint(output.detach())
        rounds = self.autocast["enabled"] or output.dtype.itemsize < 4
        tolerance = 2e-2 if rounds else 1e-5 if output.is_cpu else 2e-3  # A GPU may multiply in TF32.
        if found.shape != expected.shape or (found - expected).norm() > tolerance * expected.norm():
            self.block.recomputes_all("a part of the batch gives other results than the whole")
            return None
        return output, leaves

    def _replay(self, saved: Sequence[Tensor], plan: Plan) -> tuple[Tensor, list[Tensor]]:
        # New leaves for the parameters too, so that their hooks run once, when the gradients are handed on.
        leaves = [each.detach().requires_grad_(needed) for each, needed in zip(saved, self.needed, strict=True)]
        remaining = iter(leaves)
        arguments = [next(remaining) if constant is Tensor else constant for constant in self.constants]
        args, kwargs = _compat.tree_unflatten(arguments, self.structure)
        with (
            torch.enable_grad(),
            torch.autocast(self.kind, **self.autocast, cache_enabled=False),  # type: ignore[arg-type]
            _compat.with_parameters(self.block.module, dict(zip(self.parameters, remaining, strict=True)), True),
        ):
            output = self.block.run(plan, self.function, *args, **kwargs)
        return output if isinstance(output, Tensor) else output[0], leaves

    @staticmethod
    def _backward(output: Tensor, leaves: list[Tensor], grad: Tensor) -> list[Tensor | None]:
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        grads = iter(torch.autograd.grad(output, wanted, grad, materialize_grads=True))
        return [next(grads) if leaf.requires_grad else None for leaf in leaves]


def _fingerprint(hidden: Tensor) -> Tensor:
    """A few values of each sample, spread over tokens and features."""
    flat = hidden.flatten(1)
    return flat[:, :: flat.shape[1] // _FINGERPRINT_SIZE | 1].to(torch.float32, copy=True)


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Recomputation, result: list[Tensor], anchor: Any, *tensors: Tensor) -> Tensor:
        ctx.call, call.needed = call, ctx.needs_input_grad[3:]
        ctx.save_for_backward(_fingerprint(result[0]), *tensors)
        return result[0]

    @staticmethod
    @_compat.never_traced
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        graph.refuse_double_backward()
        fingerprint, *saved = ctx.saved_tensors
        return None, None, None, *ctx.call.gradients(saved, fingerprint, grad)
