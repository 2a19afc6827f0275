"""Putting a scheme on a model."""

from torch import nn
from torch.distributed import ProcessGroup

from altopt._models import installed_in
from altopt._warnings import warn
from altopt.vcas.arguments import VcasSampleArguments
from altopt.vcas.block import BlockForward
from altopt.vcas.discovery import BlockClass, find_blocks, linear_layers, refuse_batch_statistics
from altopt.vcas.linear import LinearForward
from altopt.vcas.outer_checkpoint import OuterCheckpoint, checkpoints_in_call
from altopt.vcas.scheme import VcasSampleScheme


class VcasModelProcessor:
    """Makes the backward pass of `model` follow `scheme`. Its modules, parameters and results stay as they are.

    With `checkpoint=True` the blocks are checkpointed, and only the kept samples recomputed. That is for blocks of your
    own: a transformers model has its own switch, which has the same effect.
    """

    def __init__(
        self, model: nn.Module, block_class: BlockClass | None, scheme: VcasSampleScheme, *, checkpoint: bool = False
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        if not isinstance(scheme, VcasSampleScheme):
            raise TypeError(f"scheme must be a VcasSampleScheme, not {type(scheme).__name__}")
        self.model, self.block_class, self.scheme, self.checkpoint = model, block_class, scheme, checkpoint

    def process(self) -> nn.Module:
        """Change the model in place, and return it. `scheme.remove()` undoes this."""
        if any(isinstance(vars(each).get("forward"), BlockForward | LinearForward) for each in self.model.modules()):
            raise RuntimeError("VCAS is already applied to this model; call remove() on its scheme first")
        if others := installed_in(self.model):
            raise ValueError(f"VCAS cannot be combined with {min(others)}: both replace the layers' products")
        if self.scheme._model is not None:
            raise RuntimeError("this scheme is already applied to a model; each model needs a scheme of its own")

        blocks: list[BlockForward] = []
        layers: dict[nn.Module, LinearForward] = {}
        layers_of_blocks = []
        for name, module in find_blocks(self.model, self.block_class).items():
            if self.checkpoint and hasattr(module, "gradient_checkpointing"):
                raise ValueError(f"{name} can checkpoint itself: switch that on in the model, not with checkpoint=True")
            block = BlockForward(module, name, len(blocks), self.scheme, self.checkpoint)
            refuse_batch_statistics(block.batch_norms)
            blocks.append(block)
            first = len(layers)
            for layer in linear_layers(module):
                if "forward" in vars(layer):
                    warn("VCAS leaves exact the weight gradients of linear layers whose `forward` has been replaced")
                elif layer not in layers:
                    layers[layer] = LinearForward(layer, len(layers), block.plan)
            layers_of_blocks.append(range(first, len(layers)))
        if not layers:
            raise ValueError(f"the blocks of {type(self.model).__name__} hold no nn.Linear or Conv1D to sample")
        self.scheme._attach(self.model, blocks, list(layers.values()), layers_of_blocks)
        self.scheme._hooks = [OuterCheckpoint(self.model, each) for each in blocks if checkpoints_in_call(each.module)]
        return self.model


def apply(
    model: nn.Module,
    args: VcasSampleArguments | None = None,
    block_class: BlockClass | None = None,
    *,
    checkpoint: bool = False,
    backend: str = "auto",
    seed: int | None = None,
    process_group: ProcessGroup | None = None,
) -> VcasSampleScheme:
    """Sample the backward pass of `model`'s blocks. It starts exact: `adapt` or `set_ratios` lowers the ratios.

    >>> scheme = altopt.vcas.apply(model)
    >>> scheme.set_ratios(act=0.5, weight=0.5)
    >>> model(**batch).loss.backward()
    """
    scheme = VcasSampleScheme(args, backend=backend, seed=seed, process_group=process_group)
    VcasModelProcessor(model, block_class, scheme, checkpoint=checkpoint).process()
    return scheme
