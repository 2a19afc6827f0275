"""The fused head: whole jobs in TRL's `SFTTrainer` beside LoRA and QLoRA, and the head beside its bare products."""

from contextlib import ExitStack

import datasets
import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import altopt
from benchmarks.trl_jobs import FUSED_LORA, LORA, OURS, QLORA, STEADY_STEPS, Process, long_rows, planned
from tests.memory import allocator_peak


def race(side_by_side, rivals, rows, batch):
    with ExitStack() as undo:
        jobs = {method: Process(undo, method, rows, batch) for method in rivals}
        side_by_side.time({method: job.step for method, job in jobs.items()}, seconds=0, least_rounds=STEADY_STEPS)
        peaks = {method: job.step().peak for method, job in jobs.items()}
    for method, peak in peaks.items():
        side_by_side.figure(f"peak, MB: {method}", peak)
    side_by_side.bar("steady step / LoRA's", side_by_side.ratio(OURS, LORA), at_most=0.9)
    return peaks


def test_trl_on_long_rows(side_by_side, toy):
    if toy:
        pytest.skip("it needs the real model")
    peaks = race(side_by_side, (OURS, LORA, FUSED_LORA, QLORA), long_rows(), 1)
    side_by_side.bar("peak / LoRA's", peaks[OURS] / peaks[LORA], at_most=0.6)
    for method in (OURS, LORA, QLORA):
        side_by_side.bar(f"plan / peak: {method}", planned(method) / peaks[method], at_least=0.9, at_most=1.1)


def test_trl_on_chats(side_by_side, toy, request):
    """Only the answers are labelled."""
    if toy or not (path := request.config.getoption("--chats")):
        pytest.skip("it needs the real model, and --chats=FILE")
    chats = datasets.Dataset.from_json(path)["messages"][: 4 * (STEADY_STEPS + 2)]
    rows = [{"prompt": turns[:-1], "completion": turns[-1:]} for turns in chats]
    peaks = race(side_by_side, (OURS, LORA, FUSED_LORA), rows, 4)
    side_by_side.bar("peak / LoRA's", peaks[OURS] / peaks[LORA], at_most=1.0)


def head_alone(words, width, tokens):
    """The passes of a model without blocks, after its first step."""
    config = LlamaConfig(vocab_size=words, hidden_size=width, num_hidden_layers=0, num_attention_heads=1)
    model, ids = AutoModelForCausalLM.from_config(config), torch.randint(words, (1, tokens))
    model.get_input_embeddings().requires_grad_(False)
    optimizer = altopt.prepare(model, 1e-4, rank=width // 9, target_modules=["lm_head"])

    def passes():
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()

    passes()
    optimizer.step()
    return passes, model.lm_head.weight.detach()


def test_bar_head_over_its_products(side_by_side, toy):
    words, width, tokens = (512, 72, 64) if toy else (49152, 576, 1024)
    passes, matrix = head_alone(words, width, tokens)
    hidden, logits = torch.randn(tokens, width), torch.empty(tokens, words)
    products = lambda: torch.mm(hidden, matrix.T, out=logits) @ matrix  # noqa: E731
    side_by_side.time({"the head": passes, "its two products": products}, least_rounds=7)
    side_by_side.bar("time / products", side_by_side.ratio("the head", "its two products"), at_most=1.25)


def test_bar_growth_with_the_vocabulary(side_by_side, toy):
    """How much four times the tokens add to the peak's growth with the vocabulary, over the logits that they add."""
    small, width, few = (512, 72, 64) if toy else (24576, 144, 1024)
    passes = {(words, n): head_alone(words, width, n)[0] for words in (small, 2 * small) for n in (few, 4 * few)}
    side_by_side.time({"the smallest": passes[small, few]}, least_rounds=1)
    growth = [allocator_peak(passes[2 * small, n]) - allocator_peak(passes[small, n]) for n in (few, 4 * few)]
    side_by_side.bar("growth with both / logits", (growth[1] - growth[0]) / (4 * small * 3 * few), at_most=0.05)
