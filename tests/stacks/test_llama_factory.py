"""LLaMA-Factory's own command, on the manual's YAML."""

import json

import pytest

import altopt
from tests.stacks.front_ends import ADAMW, ROWS, SETTINGS, Job, documented, free_port, galore_groups

BASE, GALORE = documented("LLaMA-Factory")
TINY = {"model_name_or_path": "model", "dataset_dir": ".", "dataset": "numbers", "template": "empty", "use_cpu": True}
CONFIG = BASE | SETTINGS | TINY | {"report_to": "none"}
LABELS = ROWS.clone()
LABELS[:, :8] = -100
PARSES = """
import json, yaml
from llamafactory.hparams import get_train_args
import altopt.hf
from altopt.recipes import parsed
for options, changes in json.load(open("cases.json")):
    altopt.hf.install().remove(), altopt.hf.install(**options)
    config = yaml.safe_load(open("sft.yaml"))
    words = [f"--{key}={value}" for key, value in config.items()]
    try:
        _, _, args, finetuning, _ = get_train_args(words + changes if isinstance(changes, list) else config | changes)
        found = [args.optim.value, parsed(args.optim_args), args.optim_target_modules, finetuning.use_galore]
    except ValueError as error:
        found = str(error)
    print("found", json.dumps(found))
"""


@pytest.fixture
def job(tmp_path):
    (tmp_path / "dataset_info.json").write_text(json.dumps({"numbers": {"file_name": "train.jsonl"}}))
    words = [list(map(str, row)) for row in ROWS.tolist()]
    records = [{"instruction": " ".join(row[:8]), "input": "", "output": " ".join(row[8:])} for row in words]
    return Job("llamafactory", tmp_path, records)


def test_a_method_trains_and_resumes_on_one_process(job):
    command = "altopt run --method galore_muon --options rank=8 -m llamafactory.cli train sft.yaml"
    output = job.run(command, config := CONFIG | {"per_device_train_batch_size": 4})
    assert "low_rank_backward is on" in output
    assert "the fused head is on" in output
    job.assert_a_plain_loop_gives_the_same(lambda model: altopt.prepare(model, 1e-2, rank=8, **ADAMW), LABELS)
    job.assert_it_resumes(command, config, processes=1)


def test_its_own_galore_switch_trains_and_resumes_in_the_two_workers_that_it_starts(job):
    def optimizer_for(model):
        optimizer = altopt.GaLoreAdamW(galore_groups(model, rank=8, scale=2.0, update_proj_gap=3), 1e-2, **ADAMW)
        altopt.low_rank_backward(model, optimizer)
        return optimizer

    job.environment |= {"FORCE_TORCHRUN": "1", "NPROC_PER_NODE": "2", "MASTER_PORT": str(free_port())}
    config = CONFIG | GALORE | {"galore_rank": 8, "galore_update_interval": 3, "per_device_train_batch_size": 2}
    command = "altopt run -m llamafactory.cli train sft.yaml"
    assert "altopt: galore_adamw trains" in job.run(command, config)
    job.assert_a_plain_loop_gives_the_same(optimizer_for, LABELS)
    job.assert_it_resumes(command, config, processes=2)


def test_each_galore_setting_arrives_or_is_refused(job):
    defaults, tuned = {"rank": 16, "update_proj_gap": 200, "scale": 2.0, "proj_type": "std"}, {"method": "galore_muon"}
    narrow = {"optim": "paged_adamw_8bit", "galore_layerwise": True, "galore_target": "q_proj,mlp"}
    cases = [
        ({}, {}, ["galore_adamw", defaults, None, False]),
        ({}, narrow, ["galore_adamw_8bit_layerwise", defaults | {"is_paged": True}, ["q_proj", "mlp"], False]),
        ({}, {"optim_args": "rank=4"}, ["galore_adamw", defaults | {"rank": 4}, None, False]),
        ({}, {"use_galore": False, "optim": "sgd"}, ["sgd", {}, None, False]),
        (tuned, {"galore_rank": 16}, ["galore_adamw", {"rank": 16}, None, False]),
        (tuned, ["--galore_proj_type", "left"], ["galore_adamw", {"proj_type": "left"}, None, False]),
        ({}, {"optim_args": "rank=4", "galore_rank": 8}, "set rank twice"),
        ({}, {"optim": "adafactor"}, "no GaLore with optim: adafactor"),
        ({}, {"optim_target_modules": ["mlp"]}, "delete optim_target_modules"),
    ]
    (job.folder / "cases.json").write_text(json.dumps([case[:2] for case in cases]))
    (job.folder / "parses.py").write_text(PARSES)
    lines = job.run("altopt run parses.py", CONFIG | {"use_galore": True}).splitlines()
    results = [json.loads(line.removeprefix("found")) for line in lines if line.startswith("found")]
    for (*_, wanted), found in zip(cases, results, strict=True):
        assert wanted in found if isinstance(wanted, str) else wanted == found
