"""Whole jobs with the low-rank backward pass, beside fused AdamW and PEFT's LoRA: rank 64, fp32, with clipping.

Those on SmolLM2-135M download it, and take minutes each.
"""

import copy
import itertools
import multiprocessing
import tempfile
import timeit
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import mean

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, Trainer, TrainingArguments

import altopt
import altopt.hf
from altopt.cli.jobs import _resident_peak
from altopt.cli.text import built_in_text, byte_tokens
from altopt.low_rank import products
from benchmarks.galore_workloads import NEVER
from tests import fake_gpu

SMOL, DISTILGPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
OURS, ADAMW, LORA, GALORE = "low-rank backward", "fused AdamW", "LoRA", "whole gradients"
RATE = 1e-4


def model_and_rows(name, toy):
    """Rows of 256 tokens of real text, since a refresh is slower on the flat spectrum of noise."""
    torch.manual_seed(0)
    if name == SMOL and not toy:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(built_in_text()[:30000], verbose=False).input_ids)
    else:
        width, hidden = (32, 88) if toy else (1024, 2816)
        sizes = {"hidden_size": width, "intermediate_size": hidden, "num_attention_heads": 16, "num_hidden_layers": 3}
        model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=1024, **sizes))
        tokens = byte_tokens(built_in_text())
    model.config.use_cache = False
    return model.train(), tokens[: 16 * 256].view(16, 256)[:, : 16 if toy else None]


def with_adapters(model, toy):
    return peft.get_peft_model(model, peft.LoraConfig(r=4 if toy else 64, target_modules="all-linear"))


def galore_options(gap, toy):
    return {"rank": 4 if toy else 64, "update_proj_gap": gap}


def training_step(method, name, toy, gap=NEVER, micro_batches=1, checkpointing=False):
    model, rows = model_and_rows(name, toy)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model, batches = with_adapters(model, toy) if method == LORA else model, itertools.cycle(rows.split(2))
    if method in (OURS, GALORE):
        optimizer = altopt.prepare(model, RATE, low_rank_backward=method == OURS, **galore_options(gap, toy))
    else:
        optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], RATE, fused=True)

    def step():
        for ids in itertools.islice(batches, micro_batches):
            model(ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def peak(job, *arguments):
    """The resident memory of a process of its own, above its imports, in MB."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo", "transformers.models.llama.modeling_llama"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_peak, job, *arguments).result()


def _peak(job, *arguments):
    torch.set_num_threads(1)
    imports = _resident_peak()
    job(*arguments)
    return (_resident_peak() - imports) / 1e6


def four_steps_of_the_wide_model(method, toy):
    step = training_step(method, "wide", toy, gap=2, micro_batches=2, checkpointing=True)
    for _ in range(4):
        step()


def three_steps_in_a_trainer(method, toy):
    model, rows = model_and_rows(SMOL, toy)
    settings = {"max_steps": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "bf16": False}
    settings |= {"gradient_checkpointing": True, "learning_rate": RATE, "optim": "adamw_torch_fused", "use_cpu": True}
    settings |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    data = [{"input_ids": row, "labels": row} for row in rows.tolist()]
    with tempfile.TemporaryDirectory() as folder:
        model = with_adapters(model, toy) if method == LORA else model
        trainer = Trainer(model, TrainingArguments(folder, **settings), train_dataset=data)
        (altopt.hf.attach(trainer, **galore_options(2, toy)) if method == OURS else trainer).train()


def peaks(side_by_side, job, *arguments):
    found = {}

    def measure(method):
        return lambda: found.update({method: found.get(method) or peak(job, method, *arguments)})

    side_by_side.time({method: measure(method) for method in (OURS, ADAMW, LORA)}, warmup=0, least_rounds=1)
    for method, size in found.items():
        side_by_side.figure(f"peak, MB: {method}", size)
    return found[OURS] / found[ADAMW], found[OURS] / found[LORA]


def narrow_step(method, device):
    """32 layers of width 32 on 8 tokens, so that the time is the host's."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 88, "num_attention_heads": 2, "num_hidden_layers": 32}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=128, use_cache=False, **sizes)).to(device)
    if method == OURS:
        optimizer = altopt.prepare(model, RATE, rank=8, update_proj_gap=NEVER)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    ids = torch.randint(128, (1, 8), device=device)

    def step():
        model(ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step, model, ids


def test_bar_host_time(side_by_side):
    """`python -m tests.fake_gpu --kernels cpp -m pytest` runs it on the fake GPU."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    jobs = {method: narrow_step(method, device) for method in (OURS, ADAMW)}
    side_by_side.time({method: job[0] for method, job in jobs.items()}, seconds=4, warmup=3, device=device)
    side_by_side.bar("host time / AdamW's", side_by_side.ratio(OURS, ADAMW), at_most=1.4)
    if fake_gpu.is_active():
        _, model, ids = jobs[OURS]
        model(ids, labels=ids).loss.backward()
        with fake_gpu.counting() as counts:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        side_by_side.bar("device operations in clipping", counts.launches, at_most=40)


def test_bar_time_of_the_wide_model(side_by_side, toy):
    steps = {method: training_step(method, "wide", toy) for method in (OURS, ADAMW, LORA, GALORE)}
    side_by_side.time(steps, warmup=2, least_rounds=11)
    side_by_side.bar("time / AdamW's", side_by_side.ratio(OURS, ADAMW), at_most=0.76)
    side_by_side.bar("time / LoRA's", side_by_side.ratio(OURS, LORA), at_most=0.95)


def test_bar_refreshes_of_the_wide_model(side_by_side, toy):
    """A whole run on the default schedule, with a steady step of another run after every tenth of its own."""
    run, steady = (training_step(OURS, "wide", toy, gap=gap) for gap in ("auto", NEVER))
    steps, times = 10 if toy else 300, {run: [], steady: []}
    steady()

    def both():
        for step in ([run] * 10 + [steady]) * (steps // 10):
            times[step].append(timeit.timeit(step, "gc.enable()", number=1))

    side_by_side.time({"both runs": both}, warmup=0, least_rounds=1)
    side_by_side.bar("time / as many steady steps", mean(times[run]) / mean(times[steady]), at_most=1.05)


def test_bar_peak_of_the_wide_model(side_by_side, toy):
    over_adamw, over_lora = peaks(side_by_side, four_steps_of_the_wide_model, toy)
    side_by_side.figure("peak / AdamW's", over_adamw)
    side_by_side.bar("peak / LoRA's", over_lora, at_most=0.9)


def test_smol_step_with_a_refresh(side_by_side, toy):
    steps = {"with a refresh": training_step(OURS, SMOL, toy, gap=1)}
    steps |= {method: training_step(method, SMOL, toy) for method in (OURS, ADAMW, LORA)}
    side_by_side.time(steps, warmup=1, least_rounds=3)
    side_by_side.figure("steady time / AdamW's", side_by_side.ratio(OURS, ADAMW))
    side_by_side.figure("steady time / LoRA's", side_by_side.ratio(OURS, LORA))
    side_by_side.bar("time with a refresh / AdamW's", side_by_side.ratio("with a refresh", ADAMW), at_most=1.3)


def test_smol_peak_in_a_trainer(side_by_side, toy):
    over_adamw, over_lora = peaks(side_by_side, three_steps_in_a_trainer, toy)
    side_by_side.bar("peak / AdamW's", over_adamw, at_most=0.45)
    side_by_side.bar("peak / LoRA's", over_lora, at_most=1.0)


def test_bar_padded_sentences(side_by_side, toy, request, monkeypatch):
    """distilgpt2 on SST-2's sentences in padded batches of 32. Padding has no label, and so no gradient."""
    if toy or not (path := request.config.getoption("--sentences")):
        pytest.skip("it needs the real model, and --sentences=FILE")
    (tokenizer := AutoTokenizer.from_pretrained(DISTILGPT2)).pad_token = "<|endoftext|>"
    sentences = [line.split(" ", 1)[1] for line in Path(path).read_text("utf-8").splitlines()[: 32 * 4]]
    batches = [tokenizer(sentences[at::4], padding=True, return_tensors="pt") for at in range(4)]

    def job(method):
        model, turns = (
            AutoModelForCausalLM.from_pretrained(DISTILGPT2, use_cache=False).train(),
            itertools.cycle(batches),
        )
        if method == LORA:
            trained = [param for param in with_adapters(model, toy).parameters() if param.requires_grad]
            optimizer = torch.optim.AdamW(trained, RATE, fused=True)
        else:
            optimizer = altopt.prepare(model, RATE, update_proj_gap=NEVER)

        def step(batch=None):
            batch = batch or next(turns)
            model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step(), optimizer.zero_grad()

        return model, optimizer, step

    (model, optimizer, ours), (*_, theirs) = job(OURS), job(LORA)
    side_by_side.time({OURS: ours, LORA: theirs}, seconds=0)
    side_by_side.bar("steady step / LoRA's", side_by_side.ratio(OURS, LORA), at_most=0.8)
    start, updates = copy.deepcopy((model.state_dict(), optimizer.state_dict())), []
    for packs in (True, False):
        model.load_state_dict(start[0]), optimizer.load_state_dict(copy.deepcopy(start[1]))
        torch.manual_seed(0)
        monkeypatch.setattr(products, "is_worth_packing", lambda *_, packs=packs: packs)
        ours(batches[0])
        updates.append(torch.cat([(value - start[0][key]).flatten() for key, value in model.state_dict().items()]))
    side_by_side.bar(
        "the update's distance from that on all rows",
        float(updates[0].dist(updates[1]) / updates[1].norm()),
        at_most=1e-4,
    )
