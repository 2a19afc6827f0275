"""Running a YAML front end, in the environment that test-front-ends.mk makes for it."""

import json
import math
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import torch
import yaml
from transformers import AutoModelForCausalLM

import altopt
from tests.hf.trainers import distance, llama, tokenizer, weights

ROOT = Path(__file__).parents[2]
ROWS = torch.randint(1, 32, (4, 64), generator=torch.Generator().manual_seed(0))
"""Every step sees all four, so their order does not matter."""
ROWS += ROWS % 10 == 0  # The tokenizer would split a number at its special token, "0".
ADAMW = {"betas": (0.7, 0.9), "eps": 1e-4, "weight_decay": 0.2}
SETTINGS = {"max_steps": 4, "save_steps": 2, "learning_rate": 1e-2, "max_grad_norm": 1.0, "output_dir": "out"}
SETTINGS |= {"adam_beta1": 0.7, "adam_beta2": 0.9, "adam_epsilon": 1e-4, "weight_decay": 0.2}


def documented(heading):
    """The YAML blocks of that section of the manual."""
    section = (ROOT / "docs/stacks.md").read_text("utf-8").partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return [yaml.safe_load(block) for block in re.findall(r"```yaml\n(.*?)```", section, re.DOTALL)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Job:
    """A folder with a tiny model and its data."""

    def __init__(self, front_end, folder, records):
        self.folder, programs = folder, ROOT / f".venv-{front_end}/bin"
        assert programs.exists(), "make test-stacks installs the front ends"
        for part in (llama(), tokenizer()):
            part.save_pretrained(folder / "model")
        (folder / "train.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        self.environment = os.environ | {
            "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
            "HF_HOME": str(folder / "cache"),
            "PYTHONDONTWRITEBYTECODE": "",  # Nothing was compiled when it was installed.
            "GLOO_SOCKET_IFNAME": "lo",
            "ACCELERATE_TORCH_DEVICE": "cpu",  # Two CPU processes would resume onto "cpu:0", which torch.load refuses.
            **dict.fromkeys(("HF_HUB_OFFLINE", "AXOLOTL_DO_NOT_TRACK", "DO_NOT_TRACK", "ACCELERATE_USE_CPU"), "1"),
        }

    def run(self, command, config):
        (self.folder / "sft.yaml").write_text(yaml.safe_dump(config))
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 900}
        done = subprocess.run(command.split(), cwd=self.folder, env=self.environment, check=False, **options)
        assert done.returncode == 0, done.stdout[-6000:]
        return done.stdout

    def weights(self):
        return weights(AutoModelForCausalLM.from_pretrained(self.folder / "out"))

    def assert_it_resumes(self, command, config, processes):
        """It goes on from the middle, without the first model's weights, to the very same end."""
        whole = self.weights()
        (self.folder / "out/checkpoint-2").rename(self.folder / "middle")
        assert len(list(self.folder.glob("middle/rng_state*.pth"))) == processes
        shutil.rmtree(self.folder / "out")
        llama(initializer_range=1.0).save_pretrained(self.folder / "model")
        self.run(command, config | {"resume_from_checkpoint": "middle"})
        assert torch.equal(self.weights(), whole)

    def assert_a_plain_loop_gives_the_same(self, optimizer_for, labels=ROWS):
        optimizer = optimizer_for(model := llama())
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (1 + math.cos(step / 4 * math.pi)) / 2)
        for _ in range(4):
            model(ROWS, labels=labels).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step(), schedule.step(), optimizer.zero_grad()
        error = distance(self.weights(), weights(model), weights(llama()))
        assert error < 1e-3, error


def galore_groups(model, **options):
    """As the Trainer's names for GaLore make them."""
    _, projected = altopt.galore_param_groups(model, **options)
    norms = [param for param in model.parameters() if param.ndim == 1]
    tables = [model.model.embed_tokens.weight, model.lm_head.weight]
    return [{"params": tables}, {"params": norms, "weight_decay": 0}, projected]
