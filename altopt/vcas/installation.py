"""What stands in for the blocks and layers of one model, and putting it there and taking it away."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from altopt._compat import tensors_in
from altopt._warnings import warn
from altopt.models.kinds import is_plain_product, output_embeddings
from altopt.models.stand_in import Hook, data_parallel_refusal, installed_in, keep_copies_plain, release_copies
from altopt.vcas.block import BlockForward
from altopt.vcas.discovery import BlockClass, callers_of, find_blocks, linear_layers, refuse_batch_statistics
from altopt.vcas.linear import LinearForward
from altopt.vcas.outer_checkpoint import OuterCheckpoint, checkpoints_in_call
from altopt.vcas.peers import is_distributed
from altopt.vcas.plan import Planner
from altopt.vcas.recompute import Findings

_NARROWEST_HEAD = 256  # Below it, the norms of the logits' gradient cost too much beside its products.


class _HeadOwner:
    rests = False

    def __init__(self, planner: Planner) -> None:
        self.plan_of_layer = planner.plan_of_head


class _OutputWatch(Hook):
    """A rank whose pass skips every block must still join the exchange, so the blocks' callers report a pass too."""

    def __init__(self, planner: Planner, caller: nn.Module) -> None:
        self._planner, self.remove = planner, caller.register_forward_hook(self).remove
        keep_copies_plain(caller)

    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        has_peers = not torch.compiler.is_compiling() and is_distributed()
        if has_peers and (controller := self._planner.controller_of_pass()):
            for tensor in tensors_in(output):
                if tensor.grad_fn is not None:
                    controller.watch(tensor)


class Installation:
    """The model holds its stand-ins, and they hold the scheme. So that no cycle keeps them, this holds all weakly."""

    def __init__(self, model: nn.Module, block_class: BlockClass | None, planner: Planner, checkpoint: bool) -> None:
        _check(model)
        self.block_class, self.checkpoints = block_class, checkpoint
        self.findings, self.layers_of_blocks = Findings(), list[range]()
        blocks: list[BlockForward] = []
        layers: dict[nn.Module, LinearForward] = {}
        for path, module in find_blocks(model, block_class).items():
            if checkpoint and hasattr(module, "gradient_checkpointing"):
                raise ValueError(f"{path} can checkpoint itself: switch that on in the model, not with checkpoint=True")
            blocks.append(block := BlockForward(module, path, len(blocks), planner, self.findings, checkpoint))
            refuse_batch_statistics(block.batch_norms)
            first = len(layers)
            for layer in linear_layers(module):
                if (stand_in := LinearForward(layer, len(layers), block)).wraps_nothing:
                    layers.setdefault(layer, stand_in)
                else:
                    warn("VCAS leaves exact the weight gradients of linear layers whose `forward` has been replaced")
            self.layers_of_blocks.append(range(first, len(layers)))
        if not layers:
            raise ValueError(f"the blocks of {type(model).__name__} hold no nn.Linear or Conv1D that VCAS can sample")
        parts: list[Any] = [*blocks, *layers.values()]
        if planner.adaptive and (head := _of_wide_head(model, planner)) and head.module not in layers:
            parts.append(head)
        for each in parts:
            each.install()
        callers = {block: callers_of(model, block.path) for block in blocks}
        parts += [OuterCheckpoint(each, callers[each][-1]) for each in blocks if checkpoints_in_call(each.module)]
        if planner.adaptive:
            parts += [_OutputWatch(planner, caller) for caller in set().union(*callers.values())]
        self._hold(model, blocks, list(layers.values()), parts)

    @property
    def blocks(self) -> list[BlockForward]:
        return [block for each in self._blocks if (block := each()) and block.module is not None]

    @property
    def device(self) -> torch.device:
        """The first layer's device. A layer that Accelerate has offloaded is on "meta" between its calls."""
        devices = (layer.weight.device for layer in self.layers() if layer is not None)
        return next((each for each in devices if each.type != "meta"), torch.device("cpu"))

    def layers(self) -> Iterator[Any]:
        """The linear modules by their numbers, with None for one that has been freed."""
        return (getattr(each(), "module", None) for each in self._layers)

    def trained(self) -> list[bool]:
        return [layer is not None and layer.weight.requires_grad for layer in self.layers()]

    def whole(self) -> nn.Module:
        """The model, or its blocks if it was only a container that has been freed since."""
        return nn.ModuleList(block.module for block in self.blocks) if (model := self.model()) is None else model

    def remove(self) -> None:
        for each in list(self._parts):
            each.remove()
        for module in self.whole().modules():
            release_copies(module)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.1.0 pickled this with the model."""
        self.findings, self.layers_of_blocks = state["findings"], state["layers_of_blocks"]
        built = [block for block in state["blocks"] if hasattr(block, "checkpoints")]  # One may still be loading.
        self.block_class = tuple({type(block.module) for block in built}) or None
        self.checkpoints = any(block.checkpoints for block in built)
        self._hold(state["model"], state["blocks"], state["layers"], state["_stand_ins"] + state["_hooks"])

    def _hold(
        self, model: nn.Module, blocks: list[BlockForward], layers: list[LinearForward], parts: list[Any]
    ) -> None:
        self.model, self._parts, self.sizes = weakref.ref(model), weakref.WeakSet(parts), (len(blocks), len(layers))
        self._blocks, self._layers = list(map(weakref.ref, blocks)), list(map(weakref.ref, layers))


def _check(model: nn.Module) -> None:
    if "VCAS" in (others := installed_in(model)):
        raise RuntimeError("VCAS is already applied to this model; call remove() on its scheme first")
    if others:
        raise ValueError(f"VCAS cannot be combined with {min(others)}: both replace the layers' products")
    if isinstance(model, nn.DataParallel) and len(model.device_ids) > 1:
        raise ValueError(data_parallel_refusal("VCAS", len(model.device_ids)))


def _of_wide_head(model: nn.Module, planner: Planner) -> LinearForward | None:
    """A language model's head is never sampled, but it skips the rows that have no gradient."""
    head = output_embeddings(model)
    if not (isinstance(head, nn.Linear) and is_plain_product(head)) or min(head.weight.shape) < _NARROWEST_HEAD:
        return None
    return stand_in if (stand_in := LinearForward(head, 0, _HeadOwner(planner))).wraps_nothing else None
