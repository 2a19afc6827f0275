"""Walking the part of autograd's graph that one block built."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import Node

from altopt._compat import never_traced, sequence_number
from altopt.vcas.compact import dense

# Nodes whose formulas only read their gradient, and only through torch's operations. Any other might write to it or
# hand its address to a kernel, and so never sees a `Compact`.
_READERS = """
    Add Sub Rsub Mul Div Neg Pow Sqrt Rsqrt Exp Erf Tanh Sigmoid Silu Gelu Relu Softmax SafeSoftmax MaskedFill
    NativeDropout NativeLayerNorm FusedRmsNorm Mean Sum Mm Addmm Bmm Baddbmm Clone ToCopy Alias View UnsafeView
    ReshapeAlias Transpose Permute Expand Squeeze Unsqueeze Slice Select Cat Stack Split SplitWithSizes Unbind
    ScaledDotProductFlashAttentionForCpu ScaledDotProductFlashAttention ScaledDotProductEfficientAttention
    ScaledDotProductCudnnAttention
"""
_SAMPLED_LINEAR = "VcasLinearBackward"
_TAKES_COMPACT = {f"{name}Backward{overload}" for name in _READERS.split() for overload in "01"} | {_SAMPLED_LINEAR}


def walk(root: Node, descend: Callable[[Node], bool]) -> Iterator[Node]:
    """Each node reached from `root` through those that `descend` accepts, once."""
    seen, pending = {root}, [root]
    while pending:
        node = pending.pop()
        yield node
        if descend(node):
            fresh = {below for below, _ in node.next_functions if below is not None} - seen
            seen |= fresh
            pending += fresh


def fence(root: Node, start: int) -> bool:
    """Make gradients dense wherever they leave the nodes, made since `start`, that can take a `Compact`.

    Returns whether `root` itself can take one.
    """

    def inside(node: Node) -> bool:
        return node.name() in _TAKES_COMPACT and sequence_number(node) >= start

    for node in filter(inside, walk(root, inside)):
        # Of a linear layer's gradients only the first can be compact.
        edges = node.next_functions[: 1 if node.name() == _SAMPLED_LINEAR else None]
        if exits := [position for position, (below, _) in enumerate(edges) if below is not None and not inside(below)]:
            node.register_hook(partial(_make_dense, exits))
    return inside(root)


@never_traced
def _make_dense(positions: list[int], grads: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
    return tuple(dense(grad) if position in positions else grad for position, grad in enumerate(grads))


def refuse_double_backward() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "a sampled backward pass cannot be differentiated again (create_graph=True); "
            "set scheme.sample = False for the forward pass that it belongs to"
        )
