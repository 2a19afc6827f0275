"""The model of the quality benchmark, with its data."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from transformers import LlamaConfig, LlamaForCausalLM

LENGTH = 64


@dataclass(frozen=True)
class Task:
    title: str
    model: Callable[[], torch.nn.Module]
    train: torch.Tensor
    held_out: torch.Tensor
    width: int
    steps: int
    batch_size: int
    seeds: int
    rate: float
    """The middle of AdamW's sweep."""
    other_rate: float
    """For all but the blocks' matrices. It is the same in every run, so that only the matrices' update differs."""


def _split(tokens, held_out_rows):
    """Train on the first nine tenths; hold out rows from all over the last."""
    cut = len(tokens) * 9 // 10
    rows = tokens[cut:].unfold(0, LENGTH, LENGTH)
    return tokens[:cut], rows[:: max(1, len(rows) // held_out_rows)][:held_out_rows]


def from_scratch(text):
    characters, tokens = torch.tensor([ord(character) for character in text]).unique(return_inverse=True)
    config = LlamaConfig(
        vocab_size=len(characters),
        hidden_size=128,
        intermediate_size=352,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=LENGTH,
        use_cache=False,
    )
    return Task(
        "A small Llama from scratch",
        functools.partial(LlamaForCausalLM, config),
        *_split(tokens, held_out_rows=512),
        width=config.hidden_size,
        steps=500,
        batch_size=8,
        seeds=3,
        rate=2e-3,
        other_rate=1e-2,
    )
