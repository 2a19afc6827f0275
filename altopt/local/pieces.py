"""The adapter: a causal language model as an embedding, a list of blocks and a head."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from altopt._models import unwrapped_model
from altopt.kernels.tensors import DTYPE_CODES
from altopt.optim.shards import is_dtensor

Block = Callable[[Tensor], Tensor]

# Other Hugging Face models have Llama's layout too, but scale or cap values between the pieces.
LLAMA_FAMILY = ("llama", "mistral", "qwen2", "qwen3", "phi3", "olmo2", "smollm3")
_NANO_PARTS = ("wte", "wpe", "drop", "h", "ln_f")
_SUPPORTED = (
    f"local learning takes a Hugging Face causal LM of type gpt2, {', '.join(LLAMA_FAMILY)}, "
    f"or a nanoGPT-like module with {', '.join(_NANO_PARTS)} and lm_head"
)


class Pieces:
    """`embed`, each of `calls` in turn, and then `logits` give the model's own logits."""

    def __init__(
        self, model: Any, embeddings: list[nn.Module], blocks: Sequence[nn.Module], norm: nn.Module, max_length: int
    ) -> None:
        self.model = model
        self.embeddings = embeddings
        self.blocks = list(blocks)
        self.norm = norm
        self.head = model.lm_head
        self.max_length = max_length
        self.input_vocabulary = len(_table(embeddings[0], "the token embedding"))
        self.vocabulary, self.width = _table(self.head, "lm_head").shape

    @property
    def device(self) -> torch.device:
        return self.head.weight.device

    def embed(self, ids: Tensor) -> Tensor:
        raise NotImplementedError

    def calls(self, embedded: Tensor, mask: Tensor | None) -> list[Block]:
        """Each block as a function of the hidden states alone, for this batch."""
        shared = zip(self.blocks, self._arguments(embedded, mask), strict=True)
        return [functools.partial(_run_block, block, arguments) for block, arguments in shared]

    def _arguments(self, embedded: Tensor, mask: Tensor | None) -> list[dict[str, Any]]:
        return [{}] * len(self.blocks)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(self.norm(hidden))


class _NanoGPT(Pieces):
    def __init__(self, model: Any) -> None:
        body = model if hasattr(model, "wte") else getattr(model, "transformer", model)
        _require(model, body, _NANO_PARTS)
        super().__init__(model, [body.wte, body.wpe, body.drop], body.h, body.ln_f, len(_table(body.wpe, "wpe")))

    def embed(self, ids: Tensor) -> Tensor:
        tokens, positions, drop = self.embeddings
        return drop(tokens(ids) + positions(_positions(ids)))


class _GPT2(_NanoGPT):
    def _arguments(self, embedded: Tensor, mask: Tensor | None) -> list[dict[str, Any]]:
        return [{"attention_mask": _causal_mask(self.model.config, embedded, mask, sliding=False)}] * len(self.blocks)


class _Llama(Pieces):
    def __init__(self, model: Any) -> None:
        body, config = getattr(model, "model", model), model.config
        _require(model, body, ("embed_tokens", "layers", "norm", "rotary_emb"))
        blocks = body.layers[: config.num_hidden_layers]
        super().__init__(model, [body.embed_tokens], blocks, body.norm, config.max_position_embeddings)
        self._rotary = body.rotary_emb
        if config.model_type in ("mistral", "phi3"):
            self._sliding = [config.sliding_window is not None] * len(blocks)
        else:
            kinds = getattr(config, "layer_types", None) or ["full_attention"] * len(blocks)
            self._sliding = [kind == "sliding_attention" for kind in kinds[: len(blocks)]]

    def embed(self, ids: Tensor) -> Tensor:
        return self.embeddings[0](ids)

    def _arguments(self, embedded: Tensor, mask: Tensor | None) -> list[dict[str, Any]]:
        rotation = self._rotary(embedded, _positions(embedded)[None])
        masks = {kind: _causal_mask(self.model.config, embedded, mask, sliding=kind) for kind in set(self._sliding)}
        return [{"attention_mask": masks[kind], "position_embeddings": rotation} for kind in self._sliding]


def split_model(model: Any) -> Pieces:
    """The model's pieces, or an error that says why it has none."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    model = _unwrapped(model)
    kind = getattr(getattr(model, "config", None), "model_type", None) if hasattr(model, "base_model_prefix") else None
    if kind not in (None, "gpt2", *LLAMA_FAMILY):
        raise ValueError(f"{type(model).__name__} is of type {kind!r}; {_SUPPORTED}")
    pieces = (_NanoGPT if kind is None else _GPT2 if kind == "gpt2" else _Llama)(model)
    _check_trainable(model, pieces)
    return pieces


def _check_trainable(model: nn.Module, pieces: Pieces) -> None:
    """An optimizer would find some of these faults too, but only after the blocks below had stepped."""
    if not pieces.blocks:
        raise ValueError(f"{type(model).__name__} has no blocks")
    if not any(param.requires_grad for param in model.parameters()):
        raise ValueError("the model has no parameter that requires a gradient")
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding) and module.sparse and module.weight.requires_grad:
            raise ValueError(f"{name} has sparse gradients; altopt needs dense ones (sparse=False)")
    inside = set(nn.ModuleList([*pieces.embeddings, *pieces.blocks, pieces.norm, pieces.head]).parameters())
    for name, param in model.named_parameters():
        if param.requires_grad and param not in inside:
            raise ValueError(f"{name} is in none of the embeddings, blocks and head, so it would never be trained")
        if is_dtensor(param) or param.device != pieces.device:
            raise ValueError(f"{name} is sharded or on another device; local learning needs the model on one device")
        if param.requires_grad and param.dtype not in DTYPE_CODES:
            raise ValueError(f"{name} is {param.dtype}; altopt trains float32, bfloat16 and float16")


def _unwrapped(model: Any) -> Any:
    """The module inside DDP, `torch.compile` and PEFT, whose adapters sit inside the blocks."""
    model = unwrapped_model(model)
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise ValueError("PEFT's prompt learning changes the model's input, which local learning cannot follow")
        return _unwrapped(model.get_base_model())
    return model


def _require(model: Any, body: Any, parts: Sequence[str]) -> None:
    owners = dict.fromkeys(parts, body) | {"lm_head": model}
    if missing := [part for part, owner in owners.items() if not isinstance(getattr(owner, part, None), nn.Module)]:
        raise ValueError(f"{type(model).__name__} has no module {', '.join(missing)}; {_SUPPORTED}")


def _table(module: nn.Module, name: str) -> Tensor:
    weight = getattr(module, "weight", None)
    if not isinstance(weight, Tensor) or weight.ndim != 2:
        raise ValueError(f"{name} must have a weight matrix, and {type(module).__name__} has none")
    return weight


def _positions(rows: Tensor) -> Tensor:
    return torch.arange(rows.shape[1], device=rows.device)


def _run_block(block: nn.Module, arguments: dict[str, Any], hidden: Tensor) -> Tensor:
    if not hidden.requires_grad and any(param.requires_grad for param in block.parameters()):
        hidden = hidden.detach().requires_grad_()  # Or reentrant checkpointing would give the weights no gradient.
    output = block(hidden, **arguments)
    if not isinstance(output, Tensor) or output.shape != hidden.shape:
        raise ValueError(f"a block must return one tensor of its input's shape, and {type(block).__name__} does not")
    return output


def _causal_mask(config: Any, embedded: Tensor, mask: Tensor | None, *, sliding: bool) -> Any:
    from transformers import masking_utils

    create = masking_utils.create_sliding_window_causal_mask if sliding else masking_utils.create_causal_mask
    # To learn whether a padding mask can be skipped, transformers would wait for the device.
    options = {"allow_is_causal_skip": mask is None, "cache_position": _positions(embedded)}
    options |= {"cache": None} if "cache" in _keywords(create) else {"past_key_values": None}
    return create(config, embedded, mask, **{key: options[key] for key in options.keys() & _keywords(create)})


@functools.cache
def _keywords(function: Callable[..., Any]) -> frozenset[str]:
    """These differ between releases of transformers 5."""
    return frozenset(inspect.signature(function).parameters)
