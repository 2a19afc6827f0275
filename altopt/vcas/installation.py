"""What stands in for the blocks and layers of one model, and putting it there and taking it away."""

from typing import Any

import torch
from torch import nn

from altopt._warnings import warn
from altopt.models.kinds import installed_in, is_plain_product, output_embeddings
from altopt.vcas.block import BlockForward
from altopt.vcas.discovery import BlockClass, find_blocks, linear_layers, refuse_batch_statistics
from altopt.vcas.linear import LinearForward
from altopt.vcas.outer_checkpoint import OuterCheckpoint, checkpoints_in_call
from altopt.vcas.plan import Planner
from altopt.vcas.recompute import Findings

_NARROWEST_HEAD = 256  # Below it, the norms of the logits' gradient cost too much beside its products.


class _HeadOwner:
    rests = False

    def __init__(self, planner: Planner) -> None:
        self.plan_of_layer = planner.plan_of_head


class Installation:
    def __init__(
        self, model: nn.Module, block_class: BlockClass | None, planner: Planner, *, checkpoint: bool, head: bool
    ) -> None:
        """With `head`, a language model's skips its rows that have no gradient."""
        if any(isinstance(vars(each).get("forward"), BlockForward | LinearForward) for each in model.modules()):
            raise RuntimeError("VCAS is already applied to this model; call remove() on its scheme first")
        if others := installed_in(model):
            raise ValueError(f"VCAS cannot be combined with {min(others)}: both replace the layers' products")
        self.model, self.findings = model, Findings()
        self.blocks: list[BlockForward] = []
        self.layers_of_blocks: list[range] = []
        layers: dict[nn.Module, LinearForward] = {}
        for name, module in find_blocks(model, block_class).items():
            if checkpoint and hasattr(module, "gradient_checkpointing"):
                raise ValueError(f"{name} can checkpoint itself: switch that on in the model, not with checkpoint=True")
            block = BlockForward(module, name, len(self.blocks), planner, self.findings, checkpoint)
            refuse_batch_statistics(block.batch_norms)
            self.blocks.append(block)
            first = len(layers)
            for layer in linear_layers(module):
                if "forward" in vars(layer):
                    warn("VCAS leaves exact the weight gradients of linear layers whose `forward` has been replaced")
                elif layer not in layers:
                    layers[layer] = LinearForward(layer, len(layers), block)
            self.layers_of_blocks.append(range(first, len(layers)))
        if not layers:
            raise ValueError(f"the blocks of {type(model).__name__} hold no nn.Linear or Conv1D to sample")
        self.layers = list(layers.values())
        self._stand_ins: list[Any] = self.blocks + self.layers
        if head and (found := _wide_head(model)) and found not in layers:
            self._stand_ins.append(LinearForward(found, 0, _HeadOwner(planner)))
        for each in self._stand_ins:
            each.module.forward = each
        self._hooks = [OuterCheckpoint(model, each) for each in self.blocks if checkpoints_in_call(each.module)]

    @property
    def device(self) -> torch.device:
        return self.layers[0].module.weight.device

    def remove(self) -> None:
        if any(vars(each.module).get("forward") is not each for each in self._stand_ins):
            raise RuntimeError("something has wrapped a block's or layer's `forward` since VCAS did; remove that first")
        for each in self._stand_ins:
            del each.module.forward
            if each.previous is not None:
                each.module.forward = each.previous
        for hook in self._hooks:
            hook.remove()


def _wide_head(model: Any) -> nn.Module | None:
    head: Any = output_embeddings(model)
    is_plain = isinstance(head, nn.Linear) and is_plain_product(head) and "forward" not in vars(head)
    return head if is_plain and min(head.weight.shape) >= _NARROWEST_HEAD else None
