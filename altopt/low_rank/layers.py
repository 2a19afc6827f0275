"""Standing in for a layer's `forward`, so that its weight's gradient arrives as two thin factors.

The layer computes its own product, on a detached weight. Beside it runs a node that keeps the input and is handed the
output's gradient. That node comes first, so activation checkpointing still stops before a block's last product.
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from altopt import _compat
from altopt.galore.low_rank_gradient import LowRankGradient
from altopt.low_rank.factors import Gradient, Lookup, Product
from altopt.low_rank.heap import trim_heap
from altopt.low_rank.weight import LowRankWeight, is_vocabulary
from altopt.models.kinds import is_linear, is_plain_product

_by_number: "weakref.WeakValueDictionary[int, LowRankLayer]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


def can_stand_in(module: nn.Module) -> bool:
    is_table = isinstance(module, nn.Embedding) and not (module.sparse or module.scale_grad_by_freq)
    return is_table or is_linear(module)


class LowRankLayer:
    installed_by = "low_rank_backward"

    def __init__(self, module: Any, weight: LowRankWeight, handle: Any) -> None:
        self.module, self.weight, self.handle, self.is_on = module, weight, handle, True
        self.previous = vars(module).get("forward")
        self._is_table = isinstance(module, nn.Embedding)
        self._is_transposed = not isinstance(module, nn.Embedding | nn.Linear)
        own = type(module).forward
        is_unwrapped = self.previous is None or getattr(self.previous, "func", None) is own
        self._is_plain = is_unwrapped and (is_plain_product(module) or own is nn.Embedding.forward)
        self._hooks: dict[Tensor, Any] = {}
        _by_number[number := next(_numbers)] = self
        self.ticket = torch.tensor(number, dtype=torch.float32, device="cpu", requires_grad=True)
        """Names this layer to a compiled graph, which keeps `_take_gradient` because the ticket wants its result."""
        self.ticket_accumulator = _compat.accumulator_of(self.ticket)

    def __reduce__(self) -> Any:
        """A copy of the model is an ordinary one."""
        return functools.partial, ((self.previous,) if self.previous else (type(self.module).forward, self.module))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, tensor = self.module, self.module.weight
        if not (self.is_on and torch.is_grad_enabled() and tensor.requires_grad and self._is_ours(tensor)):
            return self._own_forward(*args, **kwargs)
        if (
            self._has_hooks() if torch.compiler.is_compiling() else _compat.has_tensor_hooks(tensor)
        ):  # They are owed the whole gradient.
            if self.weight.is_sharded:
                self.watch(tensor)
            return self._own_forward(*args, **kwargs)
        if self._is_plain:
            (input,) = *args, *kwargs.values()
            return self.intercept(self._product, input, module.weight)
        if torch.compiler.is_compiling():
            return self._own_forward(*args, **kwargs)
        with _Watching(self, tensor):
            return self._own_forward(*args, **kwargs)

    def remove(self) -> None:
        """If something has wrapped this since, it stays, and passes calls on."""
        self.is_on = False
        for hook in self._hooks.values():
            hook.remove()
        if vars(self.module).get("forward") is self:
            del self.module.forward
            if self.previous is not None:
                self.module.forward = self.previous

    def watch(self, tensor: Tensor) -> None:
        """Catch the whole gradients that other uses of the weight leave in `tensor.grad`."""
        if tensor not in self._hooks:
            self._hooks[tensor] = tensor.register_post_accumulate_grad_hook(self._on_whole_gradient)

    def intercept(self, product: Callable[[Tensor, Tensor], Tensor], input: Tensor, tensor: Tensor) -> Tensor:
        if input.is_nested or input.layout is not torch.strided:
            return product(input, tensor)
        if self._is_table:
            shape, dtype = (*input.shape, tensor.shape[1]), tensor.dtype
        else:
            shape, kind = (*input.shape[:-1], tensor.shape[int(self._is_transposed)]), input.device.type
            dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype
        if torch.compiler.is_compiling():
            zeros = _CompiledReceiver.apply(self.ticket, tensor, input.detach(), shape, dtype)
            output = product(input, tensor.detach())
            return output + zeros.to(output.dtype)
        if self.weight.is_sharded:
            self.watch(tensor)
        if tensor.is_cpu and not self._is_table and is_vocabulary(tensor):
            trim_heap()
        blank = _Receiver.apply(tensor, input.detach(), self, shape, dtype)
        return _Fork.apply(product(input, tensor.detach()), blank)

    def gradient(self, input: Tensor, output_grad: Tensor) -> Gradient:
        grads = output_grad.reshape(-1, output_grad.shape[-1])
        if self._is_table:
            ids, padding = input.reshape(-1), self.module.padding_idx
            grads = grads if padding is None else grads.masked_fill((ids == padding)[:, None], 0)
            return Lookup(ids, grads, self.weight.param.shape[0])
        inputs = input.reshape(-1, input.shape[-1]).to(grads.dtype)
        return Product(inputs, grads) if self._is_transposed else Product(grads, inputs)

    def _is_ours(self, tensor: Tensor) -> bool:
        """FSDP2 lends the layer a gathered weight. Any other stand-in, as of `functional_call`, is not projected."""
        param = self.weight.param
        if self.weight.is_sharded:
            return type(tensor) is nn.Parameter and tensor.device == param.device
        return tensor is param

    @_compat.asked_once_for_a_graph
    def _has_hooks(self) -> bool:
        """A compiler would see no hooks, so it asks this, once for each graph."""
        return _compat.has_tensor_hooks(self.module.weight)

    def _own_forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.previous is not None:
            return self.previous(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def _product(self, input: Tensor, tensor: Tensor) -> Tensor:
        module = self.module
        if self._is_table:
            return functional.embedding(input, tensor, module.padding_idx, module.max_norm, module.norm_type)
        return functional.linear(input, tensor.mT if self._is_transposed else tensor, module.bias)

    @_compat.never_traced
    def _on_whole_gradient(self, tensor: Tensor) -> None:
        if (grad := tensor.grad) is not None and not isinstance(grad, LowRankGradient):
            tensor.grad = None
            self.weight.receive_whole(grad)


class _Watching(TorchFunctionMode):
    """Finds the product inside a `forward` that does more, such as that of Gemma's scaled embedding."""

    def __init__(self, layer: LowRankLayer, tensor: Tensor) -> None:
        super().__init__()
        self._layer, self._tensor = layer, tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        module, kwargs = self._layer.module, kwargs or {}
        is_product = func is functional.linear and isinstance(module, nn.Linear)
        if func is functional.embedding and isinstance(module, nn.Embedding):
            is_product = kwargs["padding_idx"] == module.padding_idx and not kwargs["scale_grad_by_freq"]
        if is_product and len(args) > 1 and args[1] is self._tensor and torch.is_grad_enabled():
            return self._layer.intercept(lambda *operands: func(*operands, *args[2:], **kwargs), *args[:2])
        return func(*args, **kwargs)


class _Receiver(torch.autograd.Function):
    """Its output has no values. It is there to be given the gradient of the layer's."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, input: Tensor, layer: LowRankLayer, shape: Any, dtype: Any) -> Tensor:
        ctx.save_for_backward(input)
        ctx.layer = layer
        return tensor.new_empty_strided(shape, [0] * len(shape), dtype=dtype)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        gradient, whole = ctx.layer.gradient(*ctx.saved_tensors, output_grad), None
        if ctx.layer.is_on and _compat.fate_of_gradient(ctx.next_functions[0][0]) == "accumulated":
            ctx.layer.weight.receive(gradient)
        else:  # `torch.autograd.grad` asks for it, or the layer has been given back since its forward pass.
            whole = gradient.rows(slice(None))
        return whole, None, None, None, None


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, blank: Tensor) -> Tensor:
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        if torch.is_grad_enabled():
            raise RuntimeError("low_rank_backward has no second derivatives, so it cannot take create_graph=True")
        return grad, grad


class _CompiledReceiver(torch.autograd.Function):
    """A compiler removes the addition of its zeros."""

    @staticmethod
    def forward(ctx: Any, ticket: Tensor, weight: Tensor, input: Tensor, shape: Any, dtype: Any) -> Tensor:
        ctx.save_for_backward(ticket, input)
        return input.new_zeros(shape, dtype=dtype)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        return _take_gradient(*ctx.saved_tensors, output_grad), None, None, None, None


@torch.library.custom_op("altopt::take_gradient", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _take_gradient(ticket: Tensor, input: Tensor, output_grad: Tensor) -> Tensor:
    layer = _by_number.get(int(ticket))
    if layer is None or not layer.is_on:
        raise RuntimeError("low_rank_backward was removed between a compiled forward pass and its backward pass")
    if (fate := _compat.fate_of_gradient(layer.ticket_accumulator)) == "unwanted":  # The pass names its inputs.
        edges = getattr(_compat.running_node(), "next_functions", ())
        own = (node for node, _ in edges if getattr(node, "variable", None) is layer.module.weight)
        fate = next(map(_compat.fate_of_gradient, own), fate)
    if fate == "returned":
        raise RuntimeError("under torch.compile and low_rank_backward, autograd.grad cannot reach a projected weight")
    if fate == "accumulated":
        layer.weight.receive(layer.gradient(input, output_grad))
    return torch.zeros_like(ticket)


_take_gradient.register_fake(lambda ticket, input, output_grad: torch.empty_like(ticket))
