"""The sampled backward pass beside the exact one, on two copies of one model and the same matrix library."""

import copy
import itertools
import textwrap
import time

import pytest
import torch
from torch import nn

import altopt.vcas
from altopt.cli.corpus import summed_loss
from altopt.cli.text import built_in_text, byte_tokens
from altopt.cli.tiny_model import TinyModel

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


def whole_pass(model, batches):
    batches, params = itertools.cycle(batches), list(model.parameters())

    def run():
        for param in params:
            param.grad = None
        model(**next(batches)).loss.backward()

    return run


def narrow_bert():
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 64, "vocab_size": 100}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(num_hidden_layers=24, **sizes))
    return model.train(), [{"input_ids": torch.randint(100, (8, 4)), "labels": torch.randint(2, (8,))}]


def test_bar_host_time(side_by_side):
    exact, batches = narrow_bert()
    sampled = copy.deepcopy(exact)
    altopt.vcas.apply(sampled).set_ratios(act=0.5, weight=0.5)
    side_by_side.time(
        {"vcas": whole_pass(sampled, batches), "exact": whole_pass(exact, batches)}, seconds=3.0, warmup=3
    )
    side_by_side.bar("forward and backward / exact", side_by_side.ratio("vcas", "exact"), at_most=1.7)


def toy_model():
    model, tokens = TinyModel(256, 32), byte_tokens(built_in_text())[: 64 * 16 * 32].view(64, 16, 32)
    return model, list(tokens), lambda model, ids: summed_loss(model, ids, ids) / ids[:, 1:].numel()


def text_batches(tokenizer, padded):
    """Paragraphs: of up to 96 tokens, padded and with their first half as a prompt; or 64 tokens, all labelled."""
    tokenizer.pad_token = tokenizer.eos_token
    paragraphs = [each for each in built_in_text().split("\n\n") if len(each) > 40]
    texts = paragraphs if padded else textwrap.wrap(" ".join(built_in_text().split()), 600)
    order, batches = torch.randperm(len(texts), generator=torch.Generator().manual_seed(0)).tolist(), []
    for start in range(0, 34 * 4, 4):
        rows = [" ".join(texts[at].split()) for at in order[start : start + 4]]
        batch = dict(
            tokenizer(rows, padding=True, truncation=True, max_length=96 if padded else 64, return_tensors="pt")
        )
        mask = batch["attention_mask"]
        is_prompt = padded * (mask.cumsum(1) <= mask.sum(1, keepdim=True) // 2)
        batches.append(batch | {"labels": batch["input_ids"].masked_fill((mask == 0) | is_prompt, -100)})
    return batches


def train_in_turns(side_by_side, exact, batches, loss_of, steps):
    """Two copies take their steps in turn. Returns the ratio of all their CPU time, and the models."""
    models, seconds = {"vcas": copy.deepcopy(exact), "exact": exact}, {"vcas": 0.0, "exact": 0.0}
    optimizers = {name: torch.optim.AdamW(model.parameters(), 1e-4, fused=True) for name, model in models.items()}
    altopt.vcas.apply(models["vcas"])

    def run():
        for step, batch in zip(range(steps), itertools.cycle(batches)):
            for name in sorted(models, reverse=step % 2):
                torch.manual_seed(step)
                seconds[name] -= time.process_time()
                loss_of(models[name], batch).backward()
                optimizers[name].step()
                optimizers[name].zero_grad()
                seconds[name] += time.process_time()

    side_by_side.time({"both": run}, warmup=0, least_rounds=1)
    return seconds["vcas"] / seconds["exact"], models


def own_loss(model, batch):
    return model(**batch).loss


@pytest.mark.parametrize("job", ["toy", "narrow BERT"])
def test_bar_adaptive_is_never_slower(side_by_side, toy, job):
    model, batches, loss_of = toy_model() if job == "toy" else (*narrow_bert(), own_loss)
    ratio, _ = train_in_turns(side_by_side, model, batches, loss_of, 3 if toy else 300)
    side_by_side.bar("time / exact", ratio, at_most=1.03)


@pytest.mark.parametrize("padded", [True, False], ids=["padded prompts", "fully labelled"])
def test_adaptive_on_distilgpt2(side_by_side, toy, padded):
    if toy:
        pytest.skip("it needs the real model")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False).train()
    batches = text_batches(transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2"), padded)
    ratio, models = train_in_turns(side_by_side, copy.deepcopy(model), batches[:30], own_loss, 30)
    with torch.no_grad():
        ours, exact = (sum(own_loss(each.eval(), batch).item() for batch in batches[30:]) for each in models.values())
    side_by_side.bar("time / exact", ratio, at_most=1.0 if padded else 1.03)
    side_by_side.bar("held-out loss / exact", ours / exact, at_most=1.005)


def regression(spread):
    """A model and its loss on the first few of 16 samples. With a `spread`, samples and rows matter unequally."""
    model = nn.Sequential(*[nn.Sequential(nn.Linear(256, 512), nn.Tanh(), nn.Linear(512, 256)) for _ in range(2)])

    def loss(batch, labelled):
        generator = torch.Generator().manual_seed(batch)
        x, y = torch.randn(2, 16, 64, 256, generator=generator)
        samples, rows = (torch.randn(16, each, 1, generator=generator).mul(spread).exp() for each in (1, 64))
        errors = (model(x) - y) * (samples * rows)
        return errors[:labelled].square().mean() / (samples * rows)[:labelled].square().mean()

    return model, loss


def distilgpt2_blocks():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)
    ids = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")(built_in_text(), verbose=False)
    rows = torch.tensor(ids.input_ids).unfold(0, 12, 12)
    model.requires_grad_(False).transformer.h.requires_grad_()

    def loss(batch, labelled):
        ids = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(batch))[:16]]
        return model(ids, labels=ids.masked_fill(torch.arange(16)[:, None] >= labelled, -100)).loss

    return model, loss


@pytest.mark.parametrize("job", ["even", "uneven", "distilgpt2"])
def test_bar_variance_on_any_one_batch(side_by_side, toy, job):
    """The share of labelled samples jumps. SGD's variance is that between batches with the same share."""
    if toy and job == "distilgpt2":
        pytest.skip("it needs the real model")
    model, loss = distilgpt2_blocks() if job == "distilgpt2" else regression(0.5 * (job == "uneven"))
    shares, repeats = [1, 16, 16, 1, 4, 16, 1, 1, 16, 4], 2 if toy else 4 if job == "distilgpt2" else 16
    params, scheme, errors = [each for each in model.parameters() if each.requires_grad], altopt.vcas.apply(model), []

    def gradient(value):
        return torch.cat([each.flatten() for each in torch.autograd.grad(value, params, retain_graph=True)])

    def exact(batch, labelled):
        scheme.sample = False
        value, scheme.sample = loss(batch, labelled), True
        return gradient(value)

    def run():
        between = {each: torch.stack([exact(-at, each) for at in range(repeats)]).var(0).sum() for each in {*shares}}
        for batch, labelled in enumerate(shares, 1):
            truth, value = exact(batch, labelled), loss(batch, labelled)
            errors.append([(gradient(value) - truth).square().sum() / between[labelled] for _ in range(repeats)])

    side_by_side.time({"all": run}, warmup=0, least_rounds=1)
    side_by_side.figure("largest single squared error / SGD's", float(torch.tensor(errors).max()))
    side_by_side.bar("largest added variance / SGD's", float(torch.tensor(errors).mean(1).max()), at_most=0.1)
