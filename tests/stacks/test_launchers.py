"""TRL's own SFT script and a YAML file, unchanged, through `altopt run`."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import trl
from transformers import AutoModelForCausalLM

import altopt
from tests.hf.trainers import distance, llama, tokenizer, weights

SCRIPT = Path(trl.__file__).parent / "scripts" / "sft.py"
IDS = torch.randint(1, 32, (1, 64), generator=torch.Generator().manual_seed(0))  # Enough for gradients of full rank.
CONFIG = """
model_name_or_path: model
dataset_name: data
output_dir: out
dtype: float32
bf16: false
use_cpu: true
report_to: none
max_steps: 4
save_steps: 2
per_device_train_batch_size: 2
learning_rate: 1.0e-2
weight_decay: 0.2
adam_beta1: 0.7
adam_beta2: 0.9
adam_epsilon: 1.0e-4
lr_scheduler_type: cosine
"""
ON_THE_LINE = ["--optim", "galore_adamw_8bit", "--optim_args", "rank=16"]
IN_THE_FILE = "optim: galore_adamw_8bit_layerwise\noptim_args: rank=16\noptim_target_modules: [attn, mlp]\n"


def launched(folder, command, more_config=""):
    for part in (llama(), tokenizer()):
        part.save_pretrained(folder / "model")
    (folder / "data").mkdir(exist_ok=True)
    (folder / "data/train.jsonl").write_text((json.dumps({"input_ids": IDS[0].tolist()}) + "\n") * 16)
    (folder / "sft.yaml").write_text(CONFIG + more_config)
    environment = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_CACHE": str(folder / "cache"),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    words = [sys.executable, "-m", *map(str, command), "--config", "sft.yaml"]
    result = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-3000:]
    assert "altopt: galore_adamw_8bit trains" in result.stderr
    return weights(AutoModelForCausalLM.from_pretrained(folder / "out"))


def plain_loop(low_rank):
    model = llama()
    _, projected = altopt.galore_param_groups(model, rank=16)
    norms = [param for param in model.parameters() if param.ndim == 1]
    groups = [{"params": [model.model.embed_tokens.weight, model.lm_head.weight]}, {"params": norms, "weight_decay": 0}]
    optimizer = altopt.AdamW8bit([*groups, projected], 1e-2, (0.7, 0.9), 1e-4, 0.2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
    if low_rank:
        altopt.low_rank_backward(model, optimizer)
    for _ in range(4):
        model(IDS, labels=IDS).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    return weights(model)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_the_script_gets_our_optimizer_with_its_own_settings(tmp_path):
    result = launched(tmp_path, ["altopt", "run", SCRIPT, *ON_THE_LINE])
    groups = torch.load(tmp_path / "out/checkpoint-2/optimizer.pt")["param_groups"]
    assert [(g["algorithm"], g["weight_decay"], g["betas"], g["lr"]) for g in groups if g.get("rank") == 16] == [
        ("galore_adamw", 0.2, (0.7, 0.9), pytest.approx(5e-3))
    ]
    assert distance(result, plain_loop(low_rank=False), weights(llama())) < 1e-3


@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_a_module_under_a_launcher(tmp_path, launcher):
    command = {
        "torchrun": [
            "torch.distributed.run",
            "--nproc-per-node",
            2,
            "--master-addr",
            "127.0.0.1",
            "--master-port",
            free_port(),
        ],
        "accelerate": ["accelerate.commands.launch", "--cpu"],
    }[launcher]
    result = launched(tmp_path, [*command, "-m", "altopt", "run", "-m", "trl.scripts.sft"], IN_THE_FILE)
    assert distance(result, plain_loop(low_rank=True), weights(llama())) < 1e-3
