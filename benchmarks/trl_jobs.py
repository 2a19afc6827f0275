"""Whole jobs in TRL's `SFTTrainer`, each in a process of its own, which take their steps in turn.

They run SmolLM2-135M in fp32 with checkpointing. `MALLOC_MMAP_THRESHOLD_=65536` makes their peaks those of their
tensors, and slows them; so take times without it.
"""

import multiprocessing
import re
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import datasets
import peft
import torch
import trl
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TrainerCallback

import altopt
import altopt.hf
from altopt.cli import methods
from altopt.cli.method import Setup
from altopt.cli.text import built_in_text
from altopt.cli.tracing import Job, trace

SMOL, LORA_RANK, STEADY_STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 3
OURS, NARROW, LORA, FUSED_LORA, QLORA = "attach", "attach, 4 bits", "LoRA", "LoRA with the fused head", "QLoRA"
PLANNED = {OURS: "galore-muon", NARROW: "narrow-4bit", LORA: "lora-adamw", QLORA: "qlora"}


class Step(NamedTuple):
    """The peaks are those so far, in MB above the imports."""

    peak: float
    peak_after_loading: float
    cpu_seconds: float


def _peak():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


class Pausing(TrainerCallback):
    def __init__(self, connection, imports):
        self._connection, self._imports = connection, imports

    def on_train_begin(self, *_, **__):
        self._loading = _peak()
        Path("/proc/self/clear_refs").write_text("5")  # Linux starts this process's peak afresh.

    def on_step_begin(self, *_, **__):
        self._connection.recv()
        self._began = time.process_time()

    def on_step_end(self, *_, **__):
        peaks = ((peak - self._imports) / 1e6 for peak in (max(self._loading, _peak()), _peak()))
        self._connection.send(Step(*peaks, time.process_time() - self._began))


def train(method, rows, batch, steps, gap, connection):
    torch.set_num_threads(1)
    pausing = Pausing(connection, _peak())
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    loading = {"quantization_config": nf4, "device_map": "cpu"} if method == QLORA else {}
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32, **loading)
    adapters = None if method in (OURS, NARROW) else peft.LoraConfig(r=LORA_RANK, target_modules="all-linear")
    settings = {"max_steps": steps, "per_device_train_batch_size": batch, "bf16": False, "use_cpu": True}
    with tempfile.TemporaryDirectory() as folder:
        args = trl.SFTConfig(folder, save_strategy="no", report_to="none", disable_tqdm=True, **settings)
        data = datasets.Dataset.from_list(rows)
        trainer = trl.SFTTrainer(model, args, train_dataset=data, peft_config=adapters, callbacks=[pausing])
        if adapters is None:
            altopt.hf.attach(trainer, update_proj_gap=gap, weight_bits=4 if method == NARROW else None)
        elif method == FUSED_LORA:
            altopt.fuse_head(trainer.model)
        trainer.train()


class Process:
    """By default, the first and the last of its steps refresh."""

    def __init__(self, undo, method, rows, batch, steps=STEADY_STEPS + 2, gap=STEADY_STEPS + 1):
        context = multiprocessing.get_context("forkserver")
        llama = "transformers.models.llama.modeling_llama"
        context.set_forkserver_preload([__name__, "torch._dynamo", llama, "trl.trainer.sft_trainer", "bitsandbytes"])
        self._connection, theirs = context.Pipe()
        (process := context.Process(target=train, args=(method, rows, batch, steps, gap, theirs))).start()
        undo.callback(process.terminate)
        theirs.close()
        self.steps = []

    def step(self):
        self._connection.send(None)
        self.steps.append(self._connection.recv())
        return self.steps[-1]


def long_rows():
    tokens = torch.tensor(AutoTokenizer.from_pretrained(SMOL)(built_in_text()[:60000], verbose=False).input_ids)
    return [{"input_ids": row} for row in tokens[: 8 * 1024].view(8, 1024).tolist()]


def planned(method):
    """What `altopt plan --stack trl --no-autocast --batch 1 --length 1024` gives at the method's rank, in MB."""
    row = next(each for each in methods.PLANNED if each.name == PLANNED[method])
    config = AutoConfig.from_pretrained(SMOL, use_cache=False)
    job = Job(config, (1, 1024), torch.float32, torch.device("cpu"), {}, in_trl=True)
    setup = Setup(1e-4, row.rank if method in (OURS, NARROW) else LORA_RANK, checkpointing=True)
    return trace(row, setup, job, shortcut=True).peak / 1e6
