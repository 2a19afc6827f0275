"""Small language models, and a loop to train them with or without the low-rank backward pass."""

import contextlib

import torch
import transformers
from torch import nn

import altopt
from tests.networks import weights

VOCABULARY = 61
_SIZES = {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 24}
_CONFIGS = {
    "llama": ("LlamaConfig", {"intermediate_size": 40, "num_key_value_heads": 1, "pad_token_id": 3}),
    "gemma": ("Gemma3TextConfig", {"intermediate_size": 40, "num_key_value_heads": 1, "head_dim": 12}),
    "gpt2": ("GPT2Config", {"n_positions": 16, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}),
}


def language_model(family="llama", tied=False):
    torch.manual_seed(0)
    name, options = _CONFIGS[family]
    special = {"bos_token_id": 1, "eos_token_id": 2}
    config = getattr(transformers, name)(**_SIZES, **options, **special, tie_word_embeddings=tied, use_cache=False)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def galore(model, kind=altopt.GaLoreAdamW, gap=3, options=None, **keys):
    groups = altopt.galore_param_groups(model, 4, gap, scale=1.0, **{"embeddings": "project"} | keys)
    return kind(groups, lr=1e-3, weight_decay=0.01, **options or {})


def tokens(step, part=0, parts=1):
    return torch.randint(VOCABULARY, (12, 16), generator=torch.Generator().manual_seed(step)).chunk(parts)[part]


def loss_of(model, ids):
    return model(ids, labels=ids).loss


def run(model, optimizer, steps, parts=1, loss=loss_of, set_to_none=True):
    """How far each weight moved."""
    before = weights(model)
    for step in range(steps) if isinstance(steps, int) else steps:
        for part in range(parts):
            (loss(model, tokens(step, part, parts)) / parts).backward()
        optimizer.step()
        model.zero_grad(set_to_none)
    return [(new - old).float() for new, old in zip(weights(model), before, strict=True)]


def both_ways(train, make_model=language_model, make_optimizer=galore):
    """What `train(model, optimizer)` returns with the low-rank backward pass, and without."""
    results = []
    for is_on in (True, False):
        model = make_model()
        optimizer = make_optimizer(model)
        with altopt.low_rank_backward(model, optimizer) if is_on else contextlib.nullcontext():
            results.append(train(model, optimizer))
    return results


class Routed(nn.Module):
    """Its caller chooses which experts a batch passes through, and in what order."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Linear(6, 12)
        self.experts = nn.ModuleList(nn.Linear(12, 12, bias=False) for _ in range(4))

    def forward(self, seed, route):
        x = self.stem(torch.randn(32, 6, generator=torch.Generator().manual_seed(seed)))
        for expert in route:
            x = x + self.experts[expert](x).tanh()
        return x.sin().square().mean()


def for_experts(model, gap=3):
    projected = {"params": list(model.experts.parameters()), "rank": 3, "update_proj_gap": gap}
    return altopt.GaLoreAdamW([{"params": list(model.stem.parameters())}, projected], lr=1e-3)
