"""How evenly the experts are used."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from altopt.lora.moe import named_layers, required_adapters
from altopt.models.kinds import output_embeddings

_CROSS_ATTENTIONS = {"EncDecAttention", "encoder_attn", "crossattention", "cross_attn", "cross_attention"}
_KEYS_AND_VALUES = {"k", "v", "k_proj", "v_proj", "key", "value", "c_attn"}


def load_balancing_loss(
    model: nn.Module, attention_mask: Tensor | None = None, decoder_attention_mask: Tensor | None = None
) -> Tensor:
    """The Switch Transformer's loss for the last forward pass, averaged over layers: 1 when experts share evenly.

    Add a small multiple, such as 0.01, to the task's loss. Tokens where `attention_mask` is 0 are left out. In a model
    with an encoder and a decoder, the decoder's tokens have `decoder_attention_mask`. Every other token counts once.
    """
    decoders, losses = _decoders(named_layers(model)), []
    if decoder_attention_mask is not None and not decoders:
        raise ValueError("decoder_attention_mask is for a model with an encoder and a decoder; pass attention_mask")
    masks = {"attention_mask": attention_mask, "decoder_attention_mask": decoder_attention_mask}
    for name, adapters in required_adapters(model).items():
        if adapters.routing is None:
            continue
        logits, chosen = adapters.routing
        if torch.is_grad_enabled() and adapters.training and adapters.gate.requires_grad and not logits.requires_grad:
            raise RuntimeError(
                f"the last forward pass of {name!r} recorded no gradients, so the loss could not train its gate; "
                "with activation checkpointing, pass use_reentrant=False"
            )
        is_decoders = name.startswith(decoders) and not _reads_the_encoder(name)
        mask = masks[argument := "decoder_attention_mask" if is_decoders else "attention_mask"]
        counts = logits.new_ones(len(logits)) if mask is None else (mask.flatten() != 0).to(logits)
        if len(counts) != len(logits):
            raise ValueError(f"{argument} has {len(counts)} tokens, but {name!r} saw {len(logits)}")
        counts = (counts / counts.sum().clamp(min=1)).unsqueeze(1)
        shares = (torch.zeros_like(logits).scatter(1, chosen, 1 / adapters.top_k) * counts).sum(0)
        losses.append(adapters.num_experts * (shares * (logits.softmax(1) * counts).sum(0)).sum())
    if not losses:
        raise RuntimeError("the load-balancing loss is that of the last forward pass, and there has been none")
    return torch.stack([loss.to(losses[0].device) for loss in losses]).mean()


def expert_usage(model: nn.Module, *, reset: bool = False) -> dict[str, Tensor]:
    """For each adapted layer, how many tokens have chosen each expert on this process, padding included."""
    layers = required_adapters(model)
    counts = {name: adapters.usage.clone() for name, adapters in layers.items()}
    for adapters in layers.values() if reset else ():
        adapters.usage = torch.zeros_like(adapters.usage)
    return counts


def _decoders(layers: Mapping[str, nn.Module]) -> tuple[str, ...]:
    """How the names of a decoder's layers begin, its head's included. OPT's "decoder" has no encoder, and is none."""
    parents = [name.removesuffix("decoder") for name in layers if name.rpartition(".")[2] == "decoder"]
    found = tuple(f"{parent}decoder." for parent in parents if f"{parent}encoder" in layers)
    head = output_embeddings(layers[""])
    return found and (*found, *(name for name, layer in layers.items() if layer is head))


def _reads_the_encoder(name: str) -> bool:
    *path, leaf = name.split(".")
    return leaf in _KEYS_AND_VALUES and not _CROSS_ATTENTIONS.isdisjoint(path)
