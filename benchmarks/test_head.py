"""The fused head: whole jobs in TRL's `SFTTrainer` beside LoRA and QLoRA, and the head beside its bare products.

The jobs run SmolLM2-135M in fp32 with checkpointing. `MALLOC_MMAP_THRESHOLD_=65536` makes their peaks those of their
tensors, and slows them; so take times without it.
"""

import multiprocessing
import tempfile
from contextlib import ExitStack

import datasets
import peft
import pytest
import torch
import trl
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    LlamaConfig,
    TrainerCallback,
)

import altopt
import altopt.hf
from altopt.cli import methods
from altopt.cli.jobs import _resident_peak
from altopt.cli.method import Setup
from altopt.cli.text import built_in_text
from altopt.cli.tracing import Job, trace
from tests.memory import allocator_peak

SMOL, LORA_RANK, STEADY_STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 3
OURS, LORA, FUSED_LORA, QLORA = "attach", "LoRA", "LoRA with the fused head", "QLoRA"
PLANNED = {OURS: "galore-muon", LORA: "lora-adamw", QLORA: "qlora"}


class Pausing(TrainerCallback):
    """It lets the jobs take their steps in turn."""

    def __init__(self, connection):
        self._connection = connection

    def on_step_begin(self, *_, **__):
        self._connection.recv()

    def on_step_end(self, *_, **__):
        self._connection.send(_resident_peak())


def train(method, rows, batch, connection):
    """The first and the last step refresh."""
    torch.set_num_threads(1)
    connection.send(_resident_peak())
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    loading = {"quantization_config": nf4, "device_map": "cpu"} if method == QLORA else {}
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32, **loading)
    adapters = None if method == OURS else peft.LoraConfig(r=LORA_RANK, target_modules="all-linear")
    settings = {"max_steps": STEADY_STEPS + 2, "per_device_train_batch_size": batch, "bf16": False, "use_cpu": True}
    with tempfile.TemporaryDirectory() as folder:
        args = trl.SFTConfig(folder, save_strategy="no", report_to="none", disable_tqdm=True, **settings)
        data, callbacks = datasets.Dataset.from_list(rows), [Pausing(connection)]
        trainer = trl.SFTTrainer(model, args, train_dataset=data, peft_config=adapters, callbacks=callbacks)
        if method == OURS:
            altopt.hf.attach(trainer, update_proj_gap=STEADY_STEPS + 1)
        elif method == FUSED_LORA:
            altopt.fuse_head(trainer.model)
        trainer.train()


class Process:
    def __init__(self, undo, *arguments):
        context = multiprocessing.get_context("forkserver")
        llama = "transformers.models.llama.modeling_llama"
        context.set_forkserver_preload([__name__, "torch._dynamo", llama, "trl.trainer.sft_trainer", "bitsandbytes"])
        self._connection, theirs = context.Pipe()
        (process := context.Process(target=train, args=(*arguments, theirs))).start()
        undo.callback(process.terminate)
        theirs.close()
        self._imports = self._connection.recv()

    def step(self):
        """Returns the peak so far, above the imports, in MB."""
        self._connection.send(None)
        return (self._connection.recv() - self._imports) / 1e6


def race(side_by_side, rivals, rows, batch):
    with ExitStack() as undo:
        jobs = {method: Process(undo, method, rows, batch) for method in rivals}
        side_by_side.time({method: job.step for method, job in jobs.items()}, seconds=0, least_rounds=STEADY_STEPS)
        peaks = {method: job.step() for method, job in jobs.items()}
    for method, peak in peaks.items():
        side_by_side.figure(f"peak, MB: {method}", peak)
    side_by_side.bar("steady step / LoRA's", side_by_side.ratio(OURS, LORA), at_most=0.9)
    return peaks


def planned(method):
    """What `altopt plan --stack trl --no-autocast --batch 1 --length 1024` gives at the method's rank, in MB."""
    row = next(each for each in methods.PLANNED if each.name == PLANNED[method])
    config = AutoConfig.from_pretrained(SMOL, use_cache=False)
    job = Job(config, (1, 1024), torch.float32, torch.device("cpu"), {}, in_trl=True)
    setup = Setup(1e-4, row.rank if method == OURS else LORA_RANK, checkpointing=True)
    return trace(row, setup, job, shortcut=True).peak / 1e6


def test_trl_on_long_rows(side_by_side, toy):
    if toy:
        pytest.skip("it needs the real model")
    tokens = torch.tensor(AutoTokenizer.from_pretrained(SMOL)(built_in_text()[:60000], verbose=False).input_ids)
    rows = [{"input_ids": row} for row in tokens[: 8 * 1024].view(8, 1024).tolist()]
    peaks = race(side_by_side, (OURS, LORA, FUSED_LORA, QLORA), rows, 1)
    side_by_side.bar("peak / LoRA's", peaks[OURS] / peaks[LORA], at_most=0.6)
    for method in PLANNED:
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
