"""The two models of the quality benchmark, with their data."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from benchmarks.machine import has_products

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
    autocast: bool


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
        autocast=False,
    )


def fine_tuning(text):
    tokens = torch.tensor(AutoTokenizer.from_pretrained("distilgpt2")(text, verbose=False)["input_ids"])
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    model = AutoModelForCausalLM.from_pretrained(
        "distilgpt2", dtype=torch.float32, use_cache=False, activation_function="gelu_pytorch_tanh", **no_dropout
    )
    # Half of the weights, which no method projects: their state would hide the differences.
    model.get_input_embeddings().requires_grad_(False)
    return Task(
        "Fine-tuning distilgpt2",
        functools.partial(copy.deepcopy, model),
        *_split(tokens, held_out_rows=32),
        width=model.config.hidden_size,
        steps=30,
        batch_size=4,
        seeds=1,
        rate=2e-4,
        other_rate=2e-4,
        autocast=has_products(torch.bfloat16),
    )


TASKS = {"scratch": from_scratch, "finetune": fine_tuning}
