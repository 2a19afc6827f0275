"""Tiny models of each layout, and batches for them."""

import functools

import pytest
import torch
from torch import nn

import altopt
from altopt.cli.tiny_model import TinyModel

VOCABULARY, LENGTH, WIDTH = 23, 12, 16

METHODS = {
    "forward-forward": (altopt.ForwardForward, {"threshold": "auto", "centered": True, "learning_rate": 1e-2}),
    **{
        kind: (
            altopt.SyntheticGradients,
            {"synthesizer": kind, "main_learning_rate": 1e-2, "synth_learning_rate": 1e-2},
        )
        for kind in ("mlp", "label", "head")
    },
}
each_method = pytest.mark.parametrize("kind", METHODS)
both_methods = pytest.mark.parametrize("kind", ["forward-forward", "head"])


def make(kind, model, **config):
    method, defaults = METHODS[kind]
    return method(model, defaults | config)


def nano(blocks=3, width=WIDTH, tied=False):
    model = TinyModel(VOCABULARY, LENGTH, width, blocks, heads=2)
    for embedding in (model.wte, model.wpe):
        nn.init.normal_(embedding.weight)
    if tied:
        model.lm_head.weight = model.wte.weight
    return model


def hugging_face(kind, attention=None, **options):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 3, "num_attention_heads": 2, "max_position_embeddings": LENGTH}
    if kind == "gpt2":
        sizes |= {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    else:
        sizes |= {"intermediate_size": 24, "num_key_value_heads": 1, "head_dim": WIDTH // 2}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(kind, **sizes | tokens | {"initializer_range": 0.2} | options)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention)


LAYOUTS = {
    "nano": nano,
    "nano-tied": functools.partial(nano, tied=True),
    "gpt2-tied": functools.partial(hugging_face, "gpt2"),
    "llama": functools.partial(hugging_face, "llama"),
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def counting(seed=0, rows=4):
    """Rows in which each token follows from the one before."""
    starts = torch.randint(VOCABULARY, (rows, 1), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": (starts + torch.arange(LENGTH)) % VOCABULARY}


def padded(seed=0):
    """Padded on the left, on the right, in the middle and not at all."""
    mask = torch.ones(4, LENGTH, dtype=torch.long)
    mask[0, :3] = mask[1, -5:] = mask[2, 4:6] = 0
    return counting(seed) | {"attention_mask": mask}


def logits_of(model, batch):
    return model(batch["input_ids"]) if isinstance(model, TinyModel) else model(**batch).logits


def task_loss(logits, labels):
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def weights(model):
    return {name: param.detach().clone() for name, param in model.named_parameters()}


def changed(model, before):
    return {name for name, param in model.named_parameters() if not torch.equal(param, before[name])}


def gradients_at_steps(method):
    """Fills, as the method steps, with a list of each parameter's gradients as its optimizer sees them."""
    seen = {}

    def record(optimizer, *_):
        group = optimizer.param_groups[0]
        for name, param in zip(group.get("param_names", ()), group["params"], strict=True):
            if param.grad is not None:
                seen.setdefault(name, []).append(param.grad.clone())

    for optimizer in method.optimizers:
        optimizer.register_step_pre_hook(record)
    return seen


def assert_same_state(actual, expected):
    if isinstance(expected, torch.Tensor):
        assert actual.dtype == expected.dtype
        assert torch.equal(actual, expected)
    elif isinstance(expected, dict | list | tuple):
        assert len(actual) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_same_state(actual[key], expected[key])
    else:
        assert actual == expected
