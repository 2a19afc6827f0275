"""A head's output as a tensor whose values are computed only if something reads them.

It is an ordinary node of autograd's graph, so whatever a model or a script does with it has its usual result. Only
`cross_entropy` takes another way, and no family of models needs code of its own.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn import functional

from altopt import _compat
from altopt.head.lazy import Lazy
from altopt.head.losses import losses_of
from altopt.head.operands import Deferral, Layer, Operands
from altopt.kernels.tensors import DTYPE_CODES, PLAIN_TYPES
from altopt.models.stand_in import Hook, keep_copies_plain, release_copies
from altopt.narrow.tensor import NarrowWeight

_OPERAND_TYPES = (*PLAIN_TYPES, NarrowWeight)
_NEED_MEMORY = (Tensor.numpy, Tensor.tolist, Tensor.data_ptr, Tensor.untyped_storage, Tensor.__dlpack__)
_KEEPING = (Tensor.detach, Tensor.data.__get__)  # type: ignore[attr-defined]
"""A script calls these to keep the logits for later, when the weights may have moved."""
_COPIES = (Tensor.__reduce_ex__, Tensor.__deepcopy__, Tensor.__repr__, Tensor.__array__)


@contextlib.contextmanager
def deferring(head: nn.Module, deferral: Deferral) -> Iterator[None]:
    """For the while, a call of `head` gives lazy logits wherever it can."""
    hook = head.register_forward_pre_hook(_Marker(deferral))
    keep_copies_plain(head)
    try:
        yield
    finally:
        deferral.has_ended = True
        hook.remove()
        release_copies(head)


class _Marker(Hook):
    def __init__(self, deferral: Deferral) -> None:
        self._deferral = deferral

    def __call__(self, head: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if _compat.is_under_compile() or len(args) != 1:
            return None
        return (marked(args[0], head, self._deferral),)


def marked(hidden: Any, head: nn.Module, deferral: Deferral) -> Any:
    """`hidden` as a `Hidden`, if both it and the head's weight are tensors that it knows."""
    if type(hidden) is not Tensor or type(getattr(head, "weight", None)) not in _OPERAND_TYPES or hidden.is_nested:
        return hidden
    deferral.is_lent = _compat.is_managed_by_fsdp(head)
    return Hidden.of(hidden, deferral)


class Hidden(Tensor):
    """A head's input. The head runs its own `forward`, and this is how its product is found in there."""

    plain: Tensor
    deferral: Deferral

    @staticmethod
    def of(plain: Tensor, deferral: Deferral) -> "Hidden":
        hidden = plain.as_subclass(Hidden)
        hidden.plain, hidden.deferral = plain, deferral
        return hidden

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_first = bool(args) and type(args[0]) is Hidden
        if (
            func is functional.linear
            and is_first
            and not kwargs
            and (logits := args[0].deferred(*args[1:])) is not None
        ):
            return logits
        result = _compat.no_torch_function(func, types, args, kwargs or {})
        return (
            Hidden.of(result, args[0].deferral) if func is Tensor.to and is_first and result is not args[0] else result
        )

    def deferred(self, weight: Tensor, bias: Tensor | None = None, layer: Layer | None = None) -> Tensor | None:
        """The lazy product, or None for operands that only torch can take, or that it would refuse."""
        hidden, deferral, kind = self.plain, self.deferral, self.plain.device.type
        tensors = [each for each in (hidden, weight, bias) if each is not None]
        dtypes = {each.dtype for each in tensors}
        is_cast = kind != "meta" and torch.is_autocast_enabled(kind)
        if not (
            torch.is_grad_enabled()
            and kind != "meta"
            and any(each.requires_grad for each in tensors)
            and dtypes <= DTYPE_CODES.keys()
            and (is_cast or len(dtypes) == 1)
            and all(type(each) in _OPERAND_TYPES and each.device == hidden.device for each in tensors)
            and weight.shape[1:] == hidden.shape[-1:]
            and weight.numel()
        ):
            return None
        if deferral.is_frozen:
            weight, bias, layer = weight.detach(), None if bias is None else bias.detach(), None
        dtype = torch.get_autocast_dtype(kind) if is_cast else hidden.dtype
        operands = Operands(hidden, weight, bias, dtype, layer, deferral)
        logits = _Product.apply(hidden, weight, bias, operands)
        operands.node = logits.grad_fn
        return logits


class _Product(torch.autograd.Function):
    """Its backward pass serves whatever has read the logits."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, operands: Operands) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight)
        ctx.layer = operands.layer
        return Logits(Lazy(operands, torch.empty(*hidden.shape[:-1], len(weight), dtype=operands.dtype, device="meta")))

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if grad is None:
            return None, None, None, None
        (hidden, weight), needs, grads = ctx.saved_tensors, ctx.needs_input_grad, grad.reshape(-1, grad.shape[-1])
        of_hidden, of_weight = grad @ weight.to(grad.dtype) if needs[0] else None, None
        if needs[1]:
            inputs = hidden.reshape(-1, hidden.shape[-1]).to(grad.dtype)
            of_weight = ctx.layer.deliver(ctx.next_functions[1][0], inputs, grads) if ctx.layer else grads.t() @ inputs
        return of_hidden, of_weight, grads.sum(0) if needs[2] else None, None


class Logits(Tensor):
    lazy: Lazy

    @staticmethod
    def __new__(cls: Any, lazy: Lazy) -> Any:
        like, device = lazy.layout, lazy.moved_to or lazy.operands.hidden.device
        options = {"strides": like.stride(), "storage_offset": like.storage_offset(), "dtype": like.dtype}
        logits = _compat.make_wrapper_subclass(cls, like.shape, device=device, **options)  # type: ignore[arg-type]
        logits.lazy = lazy
        return logits

    @classmethod
    @_compat.never_traced
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.cross_entropy and (loss := _cross_entropy(*args, **kwargs)) is not None:
            return loss
        if func in _KEEPING and args[0].lazy.operands.deferral.has_ended:
            return args[0].lazy.values(func.__name__).detach()
        if func in _NEED_MEMORY or func in _COPIES:
            values = args[0].lazy.values(func.__name__).detach().requires_grad_(args[0].requires_grad)
            return func(values, *args[1:], **kwargs)
        if func in (Tensor.retain_grad, torch.autograd.grad) or (
            func is Tensor.register_hook and _is_a_scripts(args[1])
        ):
            for each in _compat.tree_flatten(args[-1] if func is torch.autograd.grad else args[0])[0]:
                if isinstance(each, Logits):
                    each.lazy.operands.is_watched = True
        return _compat.no_torch_function(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if isinstance(args[0], Logits):
            if lazy := args[0].lazy.after(func, args[1:], kwargs):
                return Logits(lazy)
            if func is torch.ops.aten.detach_.default:
                return args[0]
            if torch.Tag.inplace_view in func.tags:
                raise RuntimeError(
                    f"the fused head's logits cannot change shape in place, as by {name}; clone them first"
                )
        args, kwargs = _compat.tree_map_only(Logits, lambda each: each.lazy.values(name), (args, kwargs))
        return func(*args, **kwargs)


def _is_a_scripts(hook: Any) -> bool:
    """FSDP2 and the low-rank pass hook a module's outputs only to learn when the backward pass has come that far."""
    home = getattr(hook.func if isinstance(hook, functools.partial) else hook, "__module__", None) or ""
    return not home.startswith(("torch.distributed.", "altopt."))


def is_fusable(logits: Any) -> bool:
    """Whether these are lazy logits whose gradient would flow to their product through torch's own nodes alone."""
    if not isinstance(logits, Logits) or logits.lazy.is_formed or not torch.is_grad_enabled():
        return False
    node, operands = logits.grad_fn, logits.lazy.operands
    if logits.device != operands.hidden.device:
        return False
    while node is not None and not isinstance(node, BackwardCFunction):
        node = node.next_functions[0][0] if node.next_functions else None
    return node is not None and node is operands.node and not operands.were_modified


def _cross_entropy(
    input: Any, target: Tensor, ignore_index: int = -100, reduction: str = "mean", **others: Any
) -> Tensor | None:
    """None for a call that torch must take."""
    if not (
        is_fusable(input)
        and all(value is None or (key == "label_smoothing" and not value) for key, value in others.items())
        and reduction in ("mean", "sum", "none")
        and type(target) is Tensor
        and (input.ndim, input.shape[:1], input.device, torch.int64) == (2, target.shape, target.device, target.dtype)
    ):
        return None
    loss, is_labelled = losses_of(input, target, ignore_index, is_summed=reduction != "none")
    if reduction != "none":
        loss = loss.sum() / is_labelled.sum() if reduction == "mean" else loss.sum()
    return loss if torch.is_autocast_enabled(input.device.type) else loss.to(input.dtype)
