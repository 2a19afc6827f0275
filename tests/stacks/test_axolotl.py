"""Axolotl's own command, on the manual's YAML."""

import json

import pytest

import altopt
from tests.stacks.front_ends import ADAMW, ROWS, SETTINGS, Job, documented, free_port, galore_groups

[BASE] = documented("Axolotl")
TINY = {"base_model": "model", "datasets": [{"path": "train.jsonl", "ds_type": "json"}], "sequence_len": 64}
CONFIG = BASE | SETTINGS | TINY | {"bf16": False, "warmup_steps": 0, "dataset_num_proc": 1, "num_epochs": 4}
ON_THE_CPU = """
from axolotl.integrations.base import BasePlugin
class Plugin(BasePlugin):
    def load_datasets(self, cfg, preprocess):  # The last hook before the devices are chosen.
        cfg.device_map = None  # With several processes, Axolotl takes it that each has a GPU.
"""
REGISTERS = """
import json
from altopt.hf.axolotl import Plugin
for config in json.load(open("cases.json")):
    try:
        Plugin().register(config)
    except ValueError as error:
        config = str(error)
    print("found", json.dumps(config))
"""


@pytest.fixture
def job(tmp_path):
    records = [{"input_ids": row, "labels": row, "attention_mask": [1] * len(row)} for row in ROWS.tolist()]
    return Job("axolotl", tmp_path, records)


def test_its_own_galore_switch_trains_and_resumes_on_one_process(job):
    def optimizer_for(model):
        return altopt.AdamW8bit(galore_groups(model, rank=8, scale=0.25, update_proj_gap=3), 1e-2, **ADAMW)

    galore = {"optimizer": "q_galore_adamw8bit", "qgalore_rank": 8, "qgalore_update_proj_gap": 3, "optim_args": None}
    command, config = "axolotl train sft.yaml", CONFIG | galore | {"gradient_accumulation_steps": 2}
    assert "altopt: galore_adamw_8bit trains" in job.run(command, config)
    job.assert_a_plain_loop_gives_the_same(optimizer_for)
    job.assert_it_resumes(command, config, processes=1)


def test_the_plugin_trains_and_resumes_in_the_two_workers_that_it_starts(job):
    workers = f"--nproc_per_node=2 --master_addr=127.0.0.1 --master_port={free_port()}"
    command = f"axolotl train sft.yaml --launcher torchrun -- {workers}"
    config = CONFIG | {"optim_args": BASE["optim_args"] | {"rank": 8}, "gradient_checkpointing": True}
    config["plugins"] = [*BASE["plugins"], "on_the_cpu.Plugin"]
    (job.folder / "on_the_cpu.py").write_text(ON_THE_CPU)
    output = job.run(command, config)
    assert "low_rank_backward is on" in output
    assert "the fused head is on" in output
    job.assert_a_plain_loop_gives_the_same(lambda model: altopt.prepare(model, 1e-2, rank=8, **ADAMW))
    job.assert_it_resumes(command, config, processes=2)


def test_altopt_run_reaches_its_worker_with_no_plugin(job):
    config = CONFIG | {"plugins": None, "optim_args": None, "optimizer": "adamw_bnb_8bit", "micro_batch_size": 4}
    output = job.run("altopt run --method galore_muon --options rank=8 -m axolotl.cli.main train sft.yaml", config)
    assert "altopt: galore_muon trains" in output
    job.assert_a_plain_loop_gives_the_same(lambda model: altopt.prepare(model, 1e-2, rank=8, **ADAMW))


def test_each_setting_arrives_or_is_refused(job):
    q_galore = {"optimizer": "q_galore_adamw8bit"}
    options = "scale=1,refresh=exact,proj_type=left,rank=256,update_proj_gap=200"
    cases = [
        (
            q_galore | {"qgalore_proj_type": "left", "optim_args": {"scale": 1, "refresh": "exact"}},
            {"optimizer": "galore_adamw_8bit", "optim_args": options},
        ),
        (q_galore | {"qgalore_rank": 4, "optim_args": "rank=8"}, "set rank twice"),
        (q_galore | {"qgalore_proj_bits": 4}, "delete qgalore_proj_bits"),
        ({"optimizer": "muon"}, "would ignore optimizer: muon"),
        ({"relora": True}, "delete relora"),
    ]
    (job.folder / "cases.json").write_text(json.dumps([config for config, _ in cases]))
    (job.folder / "registers.py").write_text(REGISTERS)
    lines = job.run("python registers.py", {}).splitlines()
    results = [json.loads(line.removeprefix("found")) for line in lines if line.startswith("found")]
    for (_, wanted), found in zip(cases, results, strict=True):
        assert wanted in found if isinstance(wanted, str) else wanted == found
