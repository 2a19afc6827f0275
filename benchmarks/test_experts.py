"""A mixture of experts under the low-rank pass: a Qwen3-MoE of width 512, with 8 layers of 16 experts, at rank 16."""

import pytest
import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import altopt
from benchmarks.gpu_training import train_step
from tests.memory import allocator_peak


def mixture(toy):
    width, layers = (64, 1) if toy else (512, 8)
    sizes = {"hidden_size": width, "moe_intermediate_size": width, "num_hidden_layers": layers, "vocab_size": 256}
    sizes |= {"num_experts": 16, "num_experts_per_tok": 2, "num_attention_heads": 8, "num_key_value_heads": 4}
    torch.manual_seed(0)
    return Qwen3MoeForCausalLM(Qwen3MoeConfig(head_dim=width // 8, use_cache=False, **sizes)).train()


@pytest.mark.parametrize("method", ["galore_muon", "galore_adamw_8bit"])
def test_bar_memory_beyond_the_weights(side_by_side, toy, method):
    """Two steps on 64 tokens, of which the first refreshes. The optimizer's state counts."""
    optimizer, ids = altopt.prepare(model := mixture(toy), 1e-4, method=method, rank=16), torch.randint(256, (1, 64))
    peak = allocator_peak(lambda: [train_step(model, optimizer, ids) for _ in range(2)])
    side_by_side.time({"a step": lambda: train_step(model, optimizer, ids)}, seconds=0, least_rounds=1, warmup=0)
    side_by_side.bar("peak / weights", peak / sum(param.nbytes for param in model.parameters()), at_most=0.45)


def test_bar_a_steady_step(side_by_side, toy):
    ids, ours, theirs = torch.randint(256, (1, 64) if toy else (8, 256)), mixture(toy), mixture(toy)
    jobs = {
        "altopt": (ours, altopt.prepare(ours, 1e-4, rank=16)),
        "fused AdamW": (theirs, torch.optim.AdamW(theirs.parameters(), 1e-4, fused=True)),
    }
    side_by_side.time({name: lambda job=job: train_step(*job, ids) for name, job in jobs.items()}, seconds=0)
    side_by_side.bar("time / fused AdamW's", side_by_side.ratio("altopt", "fused AdamW"), at_most=0.85)
