"""Putting a scheme on a model."""

from torch import nn
from torch.distributed import ProcessGroup

from altopt.vcas.arguments import VcasSampleArguments
from altopt.vcas.discovery import BlockClass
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
        self.scheme.install(self.model, self.block_class, checkpoint=self.checkpoint)
        return self.model


def apply(
    model: nn.Module,
    args: VcasSampleArguments | None = None,
    block_class: BlockClass | None = None,
    *,
    adaptive: bool | None = None,
    checkpoint: bool = False,
    backend: str = "auto",
    seed: int | None = None,
    process_group: ProcessGroup | None = None,
) -> VcasSampleScheme:
    """Sample the backward pass of `model`'s blocks.

    >>> import altopt, torch, transformers
    >>> model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=48, n_layer=2))
    >>> scheme = altopt.vcas.apply(model)
    >>> model(ids := torch.randint(1000, (2, 16)), labels=ids).loss.backward()

    It finds its ratios by itself, and runs exactly whatever sampling would not make faster, until `adapt` or
    `set_ratios` takes over. With `adaptive=True` a probe only measures; with False it is exact until one of those two.
    """
    scheme = VcasSampleScheme(args, adaptive=adaptive, backend=backend, seed=seed, process_group=process_group)
    VcasModelProcessor(model, block_class, scheme, checkpoint=checkpoint).process()
    return scheme
