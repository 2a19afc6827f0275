"""The sampled backward pass beside the exact one, on two copies of one model and the same matrix library."""

import copy

import pytest
import torch

import altopt.vcas

transformers = pytest.importorskip("transformers")


def bert(width, layers, dropout, toy):
    width, layers = (64, 2) if toy else (width, layers)
    config = transformers.BertConfig(
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        intermediate_size=4 * width,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
    )
    return transformers.BertForSequenceClassification(config).train()


def backward_of(model, ids, labels):
    """One forward pass now, and its backward pass at each call."""
    loss = model(input_ids=ids, labels=labels).loss

    def backward():
        model.zero_grad()
        loss.backward(retain_graph=True)

    return backward


def time_backward(side_by_side, exact, shape, ratio, device, backend="auto"):
    sampled = copy.deepcopy(exact)
    altopt.vcas.apply(sampled, backend=backend).set_ratios(act=ratio, weight=ratio)
    ids, labels = torch.randint(1000, shape, device=device), torch.randint(2, shape[:1], device=device)
    passes = {"vcas": backward_of(sampled, ids, labels), "exact": backward_of(exact, ids, labels)}
    side_by_side.time(passes, seconds=1.0, least_rounds=15, warmup=2, device=device)
    return side_by_side.ratio("vcas", "exact")


@pytest.mark.parametrize(("ratio", "dropout", "bar"), [(0.5, 0.1, 0.48), (0.5, 0.0, 0.48), (1.0, 0.1, 1.03)])
def test_bar_bert_backward(side_by_side, toy, device, ratio, dropout, bar):
    measured = time_backward(side_by_side, bert(384, 6, dropout, toy), (4, 8) if toy else (32, 64), ratio, device)
    side_by_side.bar("backward / exact", measured, at_most=bar)


def test_bar_checkpointed_llama_step(side_by_side, toy):
    width, layers, shape = (64, 2, (4, 8)) if toy else (384, 6, (32, 64))
    config = transformers.LlamaConfig(
        vocab_size=1024,
        hidden_size=width,
        intermediate_size=width * 8 // 3,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        use_cache=False,
    )
    exact = transformers.LlamaForCausalLM(config).train()
    sampled = copy.deepcopy(exact)
    altopt.vcas.apply(sampled).set_ratios(act=0.5, weight=0.5)
    ids = torch.randint(config.vocab_size, shape)

    def step_of(model):
        (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

        def step():
            model(input_ids=ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    side_by_side.time({"vcas": step_of(sampled), "exact": step_of(exact)}, least_rounds=15, warmup=2)
    side_by_side.bar("step / checkpointed exact step", side_by_side.ratio("vcas", "exact"), at_most=0.65)


@pytest.mark.gpu(family="vcas")
@pytest.mark.parametrize("dropout", [0.1, 0.0])
def test_bar_bert_large_backward_on_gpu(side_by_side, toy, device, backend, dropout):
    with device:
        model = bert(1024, 24, dropout, toy).bfloat16()
    measured = time_backward(side_by_side, model, (4, 8) if toy else (32, 512), 0.5, device, backend)
    side_by_side.bar("backward / exact", measured, at_most=0.6)
