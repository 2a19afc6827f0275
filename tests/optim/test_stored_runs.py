"""Runs that each format version stored by other means than `state_dict()` alone, and how they went on.

`python -m tests.optim.test_stored_runs 2` writes those that are missing, if 2 is the current version.
Never rewrite one of a released version.
"""

import contextlib
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import altopt
from tests.distributed.ranks import run_ranks
from tests.hf import trainers
from tests.local import models
from tests.networks import Network, batch, make_optimizer, movement, weights
from tests.optim.cases import CASES
from tests.training import relative_error, train

FOLDER = Path(__file__).parent / "checkpoints"
each_version = pytest.mark.parametrize("version", [1, 2])
SHARDED = ("galore", "galore_8bit/residual", "adamw_8bit", "ScaledAdamW", "ScaledSGD")
TRAINERS = ("galore_adamw", "galore_adamw_8bit")
LOCAL = {"forward-forward": "adamw", "head": "adamw_8bit"}
PICKLED = ("galore_adamw", "galore_residual", "scaled_adamw", "lora_sgd")


def home(version, means, name):
    return FOLDER / f"format-{version}" / means / name.replace("/", "_")


def assert_continues(moved, folder, eight_bit):
    """8-bit moments are rounded once more when they migrate, and by other random bits from then on."""
    stored = torch.load(folder / "movement.pt", weights_only=True)
    assert relative_error(moved, stored) < (0.05 if eight_bit else 1e-3)


def sharded_run(kind, folder, saves=False):
    model = Network(depth=1)
    if kind.startswith("Scaled"):
        altopt.add_moe_lora(model, ["up", "down"], num_experts=3, rank=2)
    if torch.distributed.is_initialized():
        fully_shard(model)
    if kind.startswith("Scaled"):
        optimizer = getattr(altopt, kind)(altopt.lora_param_groups(model), 1e-2, optimizer_reg=1e-2)
    else:
        optimizer = make_optimizer(model, kind)

    def run(steps):
        for step in steps:
            model(batch(step)).backward()
            optimizer.step()
            optimizer.zero_grad()

    run(range(2 * saves))
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    with contextlib.chdir(folder.parent):  # The metadata records the path.
        (dcp.save if saves else dcp.load)(state, checkpoint_id=folder.name)
    if not saves:
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    before = weights(model)
    run(range(2, 4))
    return movement(weights(model), before)


@each_version
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kind", SHARDED)
def test_a_distributed_checkpoint_of_two_ranks_continues_on_one_two_and_three(version, kind):
    folder = home(version, "distributed", kind)
    for moved in (sharded_run(kind, folder), *(run_ranks(world, sharded_run, kind, folder)[0] for world in (2, 3))):
        assert_continues(moved, folder, "8bit" in kind)


def trainer_run(name, output, resume=None, **changes):
    model = trainers.llama(num_hidden_layers=1)
    trainer = trainers.trainer_for(name, output, model=model, max_steps=4, **changes)
    after = trainers.trained(trainer, resume_from_checkpoint=resume)
    return [after - trainers.weights(type(model).from_pretrained(resume or Path(output, "checkpoint-2")))]


@each_version
@pytest.mark.parametrize("name", TRAINERS)
def test_a_trainers_checkpoint_continues(version, name, tmp_path):
    folder = home(version, "trainer", name)
    assert_continues(trainer_run(name, tmp_path, str(folder)), folder, "8bit" in name)


def local_run(kind, folder, saves=False):
    method = models.make(kind, models.nano(blocks=1, width=32), optimizer=LOCAL[kind])
    if saves:
        for seed in range(2):
            method.step(models.counting(seed))
        torch.save({"model": method.model.state_dict(), "method": method.state_dict()}, folder / "state.pt")
    stored = torch.load(folder / "state.pt", weights_only=True)
    method.model.load_state_dict(stored["model"])
    method.load_state_dict(stored["method"])
    dtypes = {state["exp_avg"].dtype for optimizer in method.optimizers for state in optimizer.state.values()}
    assert (torch.uint8 in dtypes) == ("8bit" in LOCAL[kind])
    before = weights(method.model)
    torch.manual_seed(0)
    for seed in range(2, 4):
        method.step(models.counting(seed))
    return movement(weights(method.model), before)


@each_version
@pytest.mark.parametrize("kind", LOCAL)
def test_a_local_methods_state_continues(version, kind):
    folder = home(version, "local", kind)
    assert_continues(local_run(kind, folder), folder, "8bit" in LOCAL[kind])


def pickled_run(name, folder, saves=False):
    if saves:
        optimizer = CASES[name]()
        train(optimizer, 4)
        (folder / "optimizer.pickle").write_bytes(pickle.dumps(optimizer))
    return train(pickle.loads((folder / "optimizer.pickle").read_bytes()), range(4, 6))


@each_version
@pytest.mark.parametrize("name", PICKLED)
def test_a_pickled_optimizer_continues(version, name):
    folder = home(version, "pickled", name)
    assert_continues(pickled_run(name, folder), folder, name == "galore_residual")


def write_trainer_run(name, folder):
    with tempfile.TemporaryDirectory() as output:
        moved = trainer_run(name, output, save_strategy="steps", save_steps=2)
        optional = shutil.ignore_patterns("training_args.bin", "rng_state.pth", "generation_config.json")
        shutil.copytree(Path(output, "checkpoint-2"), folder, ignore=optional, dirs_exist_ok=True)
    return moved


def write_missing(version):
    from tests.optim.test_stored_runs import sharded_run  # By the name that the ranks can import.

    writers = {
        "distributed": (SHARDED, lambda kind, folder: run_ranks(2, sharded_run, kind, folder, saves=True)[0]),
        "trainer": (TRAINERS, write_trainer_run),
        "local": (LOCAL, lambda kind, folder: local_run(kind, folder, saves=True)),
        "pickled": (PICKLED, lambda name, folder: pickled_run(name, folder, saves=True)),
    }
    for means, (names, write) in writers.items():
        for name in names:
            if not (folder := home(version, means, name)).exists():
                folder.mkdir(parents=True)
                torch.save(write(name, folder), folder / "movement.pt")


if __name__ == "__main__":
    write_missing(sys.argv[1])
