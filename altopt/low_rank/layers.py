"""Standing in for a layer's `forward`, so that its weight's gradient arrives as two thin factors."""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from altopt import _compat
from altopt.head.logits import Hidden
from altopt.low_rank import products
from altopt.low_rank.factors import Gradient, Lookup, Product
from altopt.low_rank.weight import ProjectedWeight
from altopt.models.kinds import is_linear, is_plain_product
from altopt.models.rows import as_autocast_would
from altopt.models.stand_in import StandIn
from altopt.narrow.tensor import NarrowWeight
from altopt.optim.shards import is_dtensor, split_like

_by_number: "weakref.WeakValueDictionary[int, LowRankLayer]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


def can_stand_in(module: nn.Module) -> bool:
    is_table = isinstance(module, nn.Embedding) and not (module.sparse or module.scale_grad_by_freq)
    return is_table or is_linear(module)


class Covered(StandIn):
    """It marks a module whose weights the pass covers, and keeps the handle alive. Alone it changes nothing."""

    __slots__ = ("handle",)
    installed_by = "low_rank_backward"

    def __init__(self, module: Any, handle: Any) -> None:
        super().__init__(module)
        self.handle = handle

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.own(*args, **kwargs)

    def pass_on(self, weight: ProjectedWeight, accumulator: Any, gradient: Gradient) -> Tensor | None:
        """Give the weight its gradient. Returns the whole gradient where autograd itself has a use for it."""
        if torch.is_grad_enabled():
            raise RuntimeError("low_rank_backward has no second derivatives, so it cannot take create_graph=True")
        fate, tensor = _compat.fate_of_gradient(accumulator), accumulator.variable
        if fate == "unwanted" or (fate == "accumulated" and not tensor.requires_grad):
            return None
        if fate == "returned" or not self.is_on or _compat.has_tensor_hooks(tensor):
            whole = gradient.rows(slice(None))
            return split_like(tensor, whole, tensor.shape) if is_dtensor(tensor) else whole
        weight.receive(gradient)
        return None


class LowRankLayer(Covered):
    __slots__ = ("_hooks", "_is_opaque", "_is_plain", "is_table", "is_transposed", "ticket", "weight", "wicket")

    def __init__(self, module: Any, weight: ProjectedWeight, handle: Any) -> None:
        super().__init__(module, handle)
        self.weight, weight.expects_factors = weight, True
        is_tiled = weight.is_sharded and weight.param.device_mesh.ndim > len(weight.data_groups)
        self._is_opaque = is_tiled or type(weight.param) is NarrowWeight
        """Whether the layer computes on a tensor subclass, at which a compiler's graph must end."""
        self.is_table, self.is_transposed = isinstance(module, nn.Embedding), not isinstance(module, nn.Linear)
        self._is_plain = self.wraps_nothing and (
            is_plain_product(module) or type(module).forward is nn.Embedding.forward
        )
        self._hooks = _compat.tensor_hooks(weight.param)
        """A compiler sees no hooks on a tensor, but it does guard the length of this dict."""
        _by_number[number := next(_numbers)] = self
        self.ticket = torch.tensor(number, dtype=torch.float32, device="cpu", requires_grad=True)
        """Names this layer to a compiled graph as one of its inputs, so that all blocks can share one graph."""
        self.wicket = _compat.accumulator_of(self.ticket)
        """The node that takes the ticket's gradient. Autograd runs it whenever it would accumulate the weight's."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        tensor, weight = module.weight, self.weight
        if not (weight.is_lent_as(tensor) and self.is_on and tensor.requires_grad and torch.is_grad_enabled()):
            return self.own(*args, **kwargs)
        if torch.compiler.is_compiling():
            if self._is_opaque:
                return _call_untraced(self, *args, **kwargs)
            return self._compiled(module, *args, *kwargs.values()) if self._is_plain else self.own(*args, **kwargs)
        if weight.data_groups:
            weight.watch(tensor)
        if not self._is_plain:
            with _Watching(self, tensor):
                return self.own(*args, **kwargs)
        (input,) = *args, *kwargs.values()
        if self.is_table:
            return products.Lookup.apply(input, tensor, self, module.padding_idx, module.max_norm, module.norm_type)
        return self.linear(input, tensor, module.bias)

    def linear(self, input: Tensor, tensor: Tensor, bias: Tensor | None) -> Tensor:
        if input.is_nested or input.layout is not torch.strided:
            return functional.linear(input, tensor.mT if self.is_transposed else tensor, bias)
        if type(input) is Hidden and not self.is_transposed:
            logits = input.deferred(tensor, bias, self)
            return self.linear(input.plain, tensor, bias) if logits is None else logits
        return products.linear(input, tensor, bias, self)

    def gradient(self, input: Tensor, output_grad: Tensor, tensor: Any = None) -> Gradient:
        """Given the layer's own weight, it is the gradient of the tile, if that is a DTensor."""
        if is_tiled := tensor is not None and is_dtensor(tensor):
            input, output_grad = _tiles_of(input, output_grad, tensor, self.is_transposed, self.is_table)
        grads = output_grad.flatten(0, -2) if output_grad.ndim > 1 else output_grad[None]
        if self.is_table:
            ids, padding, height = input.reshape(-1), self.module.padding_idx, self.weight.param.shape[0]
            grads = grads if padding is None else grads.masked_fill((ids == padding)[:, None], 0)
            if is_tiled and (height := (rows := self.weight.tiling.basis(True).tile).stop - rows.start):
                is_elsewhere = (ids < rows.start) | (ids >= rows.stop)
                ids = (ids - rows.start).masked_fill_(is_elsewhere, 0)
                grads = grads.masked_fill(is_elsewhere[:, None], 0)
            return Lookup(ids, grads, height) if height else Product(grads[:, :0], grads)
        inputs = input.flatten(0, -2) if input.ndim > 1 else input[None]
        return Product(inputs, grads) if self.is_transposed else Product(grads, inputs)

    def expected_columns(self) -> tuple[Tensor, bool] | None:
        """The arguments with which the next gradient's `times` will probably be called, if a steady step is to come."""
        if not (bases := self.weight.expected_bases()):
            return None
        return (bases[False], False) if False in bases else (bases[True], True)

    def deliver(self, accumulator: Any, input: Tensor, output_grad: Tensor) -> Tensor | None:
        if torch.compiler.is_compiling():  # A compiled function has called `backward()` on an eager graph.
            return _deliver_untraced(self, accumulator, input, output_grad)
        tile = accumulator.variable if self.weight.is_sharded else None
        return self.pass_on(self.weight, accumulator, self.gradient(input, output_grad, tile))

    def hand_over(self, accumulator: Any, gradient: Gradient) -> Tensor | None:
        return self.pass_on(self.weight, accumulator, gradient)

    def _compiled(self, module: Any, input: Tensor) -> Tensor:
        """The layer computes its own product on a detached weight, beside a node that is handed the gradient."""
        tensor, matrix = module.weight, module.weight.detach()
        if self._hooks or input.is_nested or input.layout is not torch.strided:
            return self.own(input)
        if self.is_table:
            zeros = _Receiver.apply(self.ticket, tensor, input, (*input.shape, matrix.shape[1]), matrix.dtype)
            return zeros + functional.embedding(input, matrix, module.padding_idx, module.max_norm, module.norm_type)
        kept, matrix = as_autocast_would(input.detach(), matrix.mT if self.is_transposed else matrix)
        zeros = _Receiver.apply(self.ticket, tensor, kept, (*input.shape[:-1], len(matrix)), kept.dtype)
        return zeros + functional.linear(input, matrix, module.bias)


_call_untraced, _deliver_untraced = map(_compat.never_traced, (LowRankLayer.__call__, LowRankLayer.deliver))


def _tiles_of(input: Any, grad: Any, tensor: Any, is_transposed: bool, is_table: bool) -> tuple[Tensor, Tensor]:
    """The local factors of a weight's tile. Under tensor parallelism's usual plans they are placed so already."""
    from torch.distributed.tensor import Replicate, Shard

    def tile(factor: Any, dim: int | None) -> Tensor:
        is_cut = [not each.is_replicate() and each.dim % 2 == dim for each in tensor.placements]
        placements = [Shard(factor.ndim - 1) if cut else Replicate() for cut in is_cut]
        return factor.redistribute(placements=placements).to_local()

    return tile(input, None if is_table else int(not is_transposed)), tile(grad, int(is_transposed))


class _Watching(TorchFunctionMode):
    """Finds the product inside a `forward` that does more, such as that of Gemma's scaled embedding."""

    def __init__(self, layer: LowRankLayer, tensor: Tensor) -> None:
        super().__init__()
        self._layer, self._tensor = layer, tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        layer, kwargs = self._layer, kwargs or {}
        if len(args) > 1 and args[1] is self._tensor and torch.is_grad_enabled():
            if func is functional.linear and not layer.is_transposed:
                return layer.linear(args[0], args[1], args[2] if len(args) > 2 else kwargs.get("bias"))
            if func is functional.embedding and layer.is_table and not kwargs["scale_grad_by_freq"]:
                options = [kwargs[key] for key in ("padding_idx", "max_norm", "norm_type")]
                if options[0] == layer.module.padding_idx:
                    return products.Lookup.apply(*args[:2], layer, *options)
        return func(*args, **kwargs)


class _Receiver(torch.autograd.Function):
    """Its output is zeros, whose addition a compiler removes. It is there to be given the gradient of the layer's."""

    @staticmethod
    def forward(ctx: Any, ticket: Tensor, weight: Tensor, input: Tensor, shape: Any, dtype: Any) -> Tensor:
        ctx.save_for_backward(ticket, input)
        return input.new_zeros(shape, dtype=dtype)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return _take_gradient(*ctx.saved_tensors, output_grad), None, None, None, None


@torch.library.custom_op("altopt::take_gradient", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _take_gradient(ticket: Tensor, input: Tensor, output_grad: Tensor) -> Tensor:
    layer = _by_number.get(int(ticket))
    if layer is None or not layer.is_on:
        raise RuntimeError("low_rank_backward was removed between a compiled forward pass and its backward pass")
    tensor = layer.module.weight
    if (fate := _compat.fate_of_gradient(layer.wicket)) == "unwanted":  # The pass names its inputs.
        edges: tuple[tuple[Node, int], ...] = getattr(_compat.running_node(), "next_functions", ())
        own = (node for node, _ in edges if getattr(node, "variable", None) is tensor)
        fate = next(map(_compat.fate_of_gradient, own), fate)
    if fate == "returned" or _compat.has_tensor_hooks(tensor):
        raise RuntimeError(
            "under torch.compile and low_rank_backward, a projected weight's whole gradient can reach neither "
            "autograd.grad nor a hook that came after the forward pass"
        )
    if fate == "accumulated" and tensor.requires_grad:
        if layer.weight.is_tied and layer.weight.needs_basis:  # It holds them, and a compiled graph reuses its memory.
            input, output_grad = input.clone(), output_grad.clone()
        layer.weight.receive(layer.gradient(input, output_grad))
    return torch.zeros_like(ticket)


_take_gradient.register_fake(lambda ticket, input, output_grad: torch.empty_like(ticket))
