"""Finding a model's blocks, and the layers in them."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

from altopt._compat import BatchNorm
from altopt.models.kinds import is_linear, is_plain_product

BlockClass = type[nn.Module] | tuple[type[nn.Module], ...]


def find_blocks(model: nn.Module, block_class: BlockClass | None) -> dict[str, nn.Module]:
    """The outermost modules of `block_class`, or else those repeated in a list, by name and from the input up."""
    classes = block_class if isinstance(block_class, tuple) else (block_class,)
    if block_class is not None and not all(isinstance(each, type) for each in classes):
        raise TypeError(f"block_class must be a module class or a tuple of them, not {block_class!r}")
    names: dict[nn.Module, str] = {}
    for name, block in _blocks_under(model, "", block_class):
        names.setdefault(block, name)
    if not names:
        if block_class is None:
            sought = "no ModuleList or Sequential repeats a module that holds linear layers; pass block_class"
        else:
            sought = f"it holds no {' or '.join(each.__name__ for each in classes if each)}"
        raise ValueError(f"no blocks found in {type(model).__name__}: {sought}")
    return {name: block for block, name in names.items()}


def callers_of(model: nn.Module, path: str) -> list[nn.Module]:
    """The modules around a block, from the model inwards, apart from the containers that are never called."""
    names = path.split(".")
    inner = (model.get_submodule(".".join(names[:depth])) for depth in range(1, len(names)))
    return [model, *(each for each in inner if not isinstance(each, nn.ModuleList | nn.ModuleDict))]


def linear_layers(block: nn.Module) -> list[nn.Module]:
    """The layers whose `forward` is the plain product. `nn.MultiheadAttention` never calls that of its own."""
    uncalled = {each.out_proj for each in block.modules() if isinstance(each, nn.MultiheadAttention)}
    return [each for each in block.modules() if each is not block and is_plain_product(each) and each not in uncalled]


def batch_norms(block: nn.Module, name: str) -> dict[str, BatchNorm]:
    return {path: each for path, each in block.named_modules(prefix=name) if isinstance(each, BatchNorm)}


def refuse_batch_statistics(norms: dict[str, BatchNorm]) -> None:
    for name, norm in norms.items():
        if norm.training or norm.running_mean is None:
            raise ValueError(
                f"{name} is a batch norm in training, so the samples of its block are not independent and VCAS cannot "
                "drop any; put it in eval mode with running statistics, or use a norm that works sample by sample"
            )


def _blocks_under(parent: nn.Module, prefix: str, block_class: BlockClass | None) -> Iterator[tuple[str, nn.Module]]:
    listed = Counter(map(type, parent)) if isinstance(parent, nn.ModuleList | nn.Sequential) else Counter()
    for name, child in parent.named_children():
        if block_class is not None:
            is_block = isinstance(child, block_class)
        else:
            repeated = listed[type(child)] > 1 or len(listed) == 1
            is_block = repeated and not isinstance(child, nn.ModuleList | nn.ModuleDict) and _has_linear(child)
        if is_block:
            yield prefix + name, child
        else:
            yield from _blocks_under(child, f"{prefix}{name}.", block_class)


def _has_linear(module: nn.Module) -> bool:
    return any(each is not module and is_linear(each) for each in module.modules())
