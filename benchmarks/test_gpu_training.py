"""Whole training steps of a Llama of 1.1 billion weights in bf16: their time, and the allocator's peak."""

import functools
import gc
import statistics
import time
from typing import NamedTuple

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig

import altopt
from benchmarks import gpu_workloads as work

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
    seconds: float
    peak_bytes: int | None
    """None on a CPU, whose allocator keeps no count."""


def llama(toy, device):
    torch.manual_seed(0)
    config = LlamaConfig(use_cache=False, **{name: sizes[toy] for name, sizes in SIZES.items()})
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def tokens(toy, device, length):
    """As frequent as words are (Zipf's law), which gives the gradients a decaying spectrum."""
    rows, length = (2, 16) if toy else (4, length)
    frequencies = 1 / torch.arange(1.0, SIZES["vocab_size"][toy] + 1, device=device)
    return torch.multinomial(frequencies, rows * length, replacement=True).view(rows, length)


def add_adapters(model, rank=16):
    """In place. PEFT makes each adapter on the default device, before it moves it."""
    with model.device:
        return get_peft_model(model, LoraConfig(r=rank, target_modules="all-linear"))


def fused_adamw(model):
    return torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], lr=RATE, fused=True)


def lora(model, rank=16):
    return fused_adamw(add_adapters(model, rank))


def galore(model, backend, toy, **keys):
    return work.steady_galore(altopt.galore_param_groups(model, **work.galore_keys(toy, **keys)), backend, toy, lr=RATE)


def galore_in_backward(model, backend, toy):
    optimizer = galore(model, backend, toy, residual=True)
    altopt.step_in_backward(optimizer)
    return optimizer


def low_rank(model, backend, toy):
    optimizer = galore(model, backend, toy, embeddings="project")
    altopt.low_rank_backward(model, optimizer)
    return optimizer


def adamw_8bit(model, backend, toy):
    return work.adamw_8bit(model.parameters(), backend, toy, lr=RATE)


def muon(model, backend, toy, bits):
    return altopt.Muon(altopt.muon_param_groups(model), lr=RATE, state_bits=bits, backend=backend)


def scaled_lora(model, backend, toy):
    groups = altopt.lora_param_groups(add_adapters(model))
    return altopt.ScaledAdamW(groups, lr=RATE, optimizer_reg=1e-2, backend=backend)


def measure(build, toy, device, refresh=False, length=512, clip=False):
    """The cost of a step with the optimizer that `build(model)` returns. One model is on the device at a time."""
    on_gpu = device.type == "cuda"
    gc.collect()
    left_over = torch.cuda.memory_allocated(device) if on_gpu else 0
    model, ids = llama(toy, device), tokens(toy, device, length)
    optimizer = build(model)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)

    def step():
        start = time.perf_counter()
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item(), time.perf_counter() - start  # `item` waits for all that is queued, the optimizer too.

    warmup = [step() for _ in range(1 if toy else 4)]
    for group in optimizer.param_groups:
        if refresh and group.get("rank"):
            group["update_proj_gap"] = 1
    losses, seconds = zip(*(step() for _ in range(1 if toy or refresh else 9)), strict=True)
    assert losses[-1] < warmup[0][0], "it did not learn its one batch"
    return Cost(statistics.median(seconds), torch.cuda.max_memory_allocated(device) - left_over if on_gpu else None)


@functools.cache
def baselines(toy, device):
    return {"fused AdamW": measure(fused_adamw, toy, device), "LoRA": measure(lora, toy, device)}


def record(record_property, costs):
    for name, cost in costs.items():
        record_property(f"ms: {name}", 1e3 * cost.seconds)
        if cost.peak_bytes is not None:
            record_property(f"peak GiB: {name}", cost.peak_bytes / 2**30)


def case(name, family, method):
    return pytest.param(method, id=name, marks=pytest.mark.gpu(stage="training", family=family))


@pytest.mark.gpu(stage="training", family="low-rank")
def test_low_rank_backward(side_by_side, record_property, toy, device, backend):
    """On long batches and with clipping, beside LoRA of the same rank."""
    builders = {
        "fused AdamW": fused_adamw,
        "altopt": lambda model: low_rank(model, backend, toy),
        "LoRA": lambda model: lora(model, work.galore_keys(toy)["rank"]),
    }
    costs = {name: measure(build, toy, device, length=2048, clip=True) for name, build in builders.items()}
    record(record_property, costs)
    side_by_side.bar("time / AdamW's", costs["altopt"].seconds / costs["fused AdamW"].seconds, at_most=0.8)


@pytest.mark.parametrize(
    "method",
    [
        case("residual", "galore", functools.partial(galore, residual=True)),
        case("residual-in-backward", "galore", galore_in_backward),
        case("galore", "galore", galore),
        case("8bit-adamw", "galore", adamw_8bit),
        case("4bit-muon", "muon", functools.partial(muon, bits=4)),
        case("scaled-lora", "lora", scaled_lora),
    ],
)
def test_training_step(record_property, toy, device, backend, method):
    record(record_property, baselines(toy, device))
    record(record_property, {"altopt": measure(lambda model: method(model, backend, toy), toy, device)})


@pytest.mark.gpu(stage="refresh", family="training")
@pytest.mark.parametrize("method", [low_rank, functools.partial(galore, residual=True)], ids=["low-rank", "residual"])
def test_training_step_that_refreshes(record_property, toy, device, backend, method):
    """Every projected matrix, from its real gradient."""
    cost = measure(lambda model: method(model, backend, toy), toy, device, refresh=True)
    record(record_property, {"altopt": cost})
