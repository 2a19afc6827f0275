"""Whole training steps of a Llama, and the optimizer's part of them, where its code and state are out of the cache."""

import copy
import statistics
import time

import pytest
import torch

import altopt
from benchmarks import galore_workloads as work
from benchmarks.machine import require_products

transformers = pytest.importorskip("transformers")

# Width, MLP width, heads, key-value heads, blocks. The large one has SmolLM2-135M's blocks.
MODELS = {"small": (128, 352, 4, 4, 2), "large": (576, 1536, 9, 3, 4)}
VOCABULARY, TOKENS = 256, (8, 64)

pytestmark = [
    pytest.mark.parametrize("threads", [1, 2], indirect=True, ids="{}-threads".format),
    pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"]),
    pytest.mark.parametrize("size", MODELS),
]


def llama(size, dtype, toy):
    require_products(dtype)
    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "num_hidden_layers")
    sizes = dict(zip(names, MODELS["small" if toy else size], strict=True))
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config).to(dtype)


def time_training(side_by_side, model, optimizers):
    """Each of `optimizers` takes a model and returns its step."""
    spent = {name: [] for name in optimizers}

    def training(name):
        own = copy.deepcopy(model)
        step = optimizers[name](own)

        def train():
            ids = torch.randint(VOCABULARY, TOKENS)
            own(ids, labels=ids).loss.backward()
            start = time.perf_counter()
            step()
            spent[name].append(time.perf_counter() - start)
            own.zero_grad()

        return train

    side_by_side.time({name: training(name) for name in optimizers}, seconds=0.6, warmup=2, least_rounds=5)
    for name, seconds in spent.items():
        side_by_side.figure(f"optimizer, ms: {name}", 1e3 * statistics.median(seconds[2:]))


def fused_adamw(model):
    return torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], fused=True).step


@pytest.mark.filterwarnings("ignore:This implementation of AdamW is deprecated")
def test_training_every_weight(side_by_side, toy, threads, dtype, size):
    def groups(model, **keys):
        return altopt.galore_param_groups(model, model.config.hidden_size // 8, work.NEVER, **keys)

    optimizers = {
        "GaLore": lambda model: altopt.AdamW8bit(groups(model)).step,
        "GaLore, residual": lambda model: altopt.AdamW8bit(groups(model, residual=True)).step,
        "8-bit AdamW": lambda model: altopt.AdamW8bit(model.parameters()).step,
        "fused AdamW": fused_adamw,
        "galore-torch": lambda model: pytest.importorskip("galore_torch").GaLoreAdamW(groups(model)).step,
    }
    time_training(side_by_side, llama(size, dtype, toy), optimizers)


def test_training_adapters(side_by_side, toy, threads, dtype, size):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(llama(size, dtype, toy), peft.LoraConfig(r=16, target_modules="all-linear"))
    theirs = pytest.importorskip("peft.optimizers").create_riemannian_optimizer
    optimizers = {
        "ScaledAdamW": lambda model: altopt.ScaledAdamW(altopt.lora_param_groups(model)).step,
        "fused AdamW": fused_adamw,
        "PEFT": lambda model: theirs(model, torch.optim.AdamW, lr=1e-3, fused=True).step,
    }
    time_training(side_by_side, model, optimizers)
