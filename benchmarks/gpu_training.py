"""A random Llama of 1.1 billion weights in bf16, and the cost of training it."""

import gc
import statistics
import time
from typing import NamedTuple

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig

SIZES = {  # The real size, then the toy's.
    "vocab_size": (32000, 64),
    "hidden_size": (2048, 32),
    "intermediate_size": (5632, 88),
    "num_attention_heads": (32, 2),
    "num_key_value_heads": (4, 2),
    "num_hidden_layers": (22, 1),
}
RATE = 1e-4


class Cost(NamedTuple):
    seconds: tuple[float, ...]
    """Of each step after the warm-up."""
    peak_bytes: int | None
    """None on a CPU, whose allocator keeps no count."""
    tokens: int
    """In a step."""


def llama(toy, device, **changes):
    torch.manual_seed(0)
    config = LlamaConfig(use_cache=False, **{name: sizes[toy] for name, sizes in SIZES.items()} | changes)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def batch(toy, device, tokens):
    """Four rows, whose tokens are as frequent as words are (Zipf's law). That gives gradients a decaying spectrum."""
    frequencies = 1 / torch.arange(1.0, SIZES["vocab_size"][toy] + 1, device=device)
    return torch.multinomial(frequencies, tokens // 64 if toy else tokens, replacement=True).view(4, -1)


def add_adapters(model):
    """In place. PEFT makes each adapter on the default device, before it moves it."""
    with model.device:
        return get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))


def train_step(model, optimizer, ids, clip=True):
    """Returns the loss, once the device has finished."""
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    if clip:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def measure(build, toy, device, *, tokens, steps, clip):
    """The cost of `steps` steps with the optimizer that `build(model)` returns. The peak covers the warm-up too."""
    on_gpu = device.type == "cuda"
    gc.collect()
    left_over = torch.cuda.memory_allocated(device) if on_gpu else 0
    model, ids = llama(toy, device), batch(toy, device, tokens)
    optimizer = build(model)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)

    def timed_step():
        start = time.perf_counter()
        return train_step(model, optimizer, ids, clip), time.perf_counter() - start

    warmup = [timed_step() for _ in range(1 if toy else 4)]
    losses, seconds = zip(*(timed_step() for _ in range(steps)), strict=True)
    assert losses[-1] < warmup[0][0], "it did not learn its one batch"
    return Cost(seconds, torch.cuda.max_memory_allocated(device) - left_over if on_gpu else None, ids.numel())


def record(record_property, name, cost):
    record_property(f"tokens a second: {name}", cost.tokens / statistics.mean(cost.seconds))
    record_property(f"median ms: {name}", 1e3 * statistics.median(cost.seconds))
    if cost.peak_bytes is not None:
        record_property(f"peak GiB: {name}", cost.peak_bytes / 2**30)
