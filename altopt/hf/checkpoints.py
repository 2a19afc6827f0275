"""Rewriting a Trainer's checkpoint that another optimizer left."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer

from altopt.foreign import load_foreign_state
from altopt.foreign.files import optimizer_state_in
from altopt.foreign.matching import Order
from altopt.hf.groups import BY_GROUP, given_groups

_OPTIMIZER, _SCHEDULER = "optimizer.pt", "scheduler.pt"


def convert_checkpoint(
    trainer: Trainer, source: str | os.PathLike[str], destination: str | os.PathLike[str], *, order: Order | None = None
) -> str:
    """Copy a checkpoint of torch's AdamW, bitsandbytes or galore-torch into one that `trainer` can resume from.

    Returns `destination`, which must be new, for `trainer.train(resume_from_checkpoint=...)`. Run it in one process.
    `order` is as for `load_foreign_state`, and is needed only if the old groups were not the Trainer's own.
    """
    source, destination = Path(source), Path(destination)
    if destination.exists():
        raise FileExistsError(f"{destination} exists already; convert into a new folder")
    optimizer = trainer.create_optimizer()
    schedule = torch.load(source / _SCHEDULER, map_location="cpu", weights_only=True)
    saved = optimizer_state_in(source)
    old_groups = saved["param_groups"]
    load_foreign_state(optimizer, saved, order=_old_order(trainer, old_groups) if order is None else order)
    schedule = _for_groups(schedule, old_groups, optimizer.param_groups)
    # Without its optimizer's file, the Trainer would resume from a half-written folder with fresh state.
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="tmp-", dir=destination.parent) as folder:
        unfinished = Path(folder, destination.name)
        shutil.copytree(source, unfinished, ignore=shutil.ignore_patterns(_OPTIMIZER, _SCHEDULER, Path(folder).name))
        torch.save(optimizer.state_dict(), unfinished / _OPTIMIZER)
        torch.save(schedule, unfinished / _SCHEDULER)
        unfinished.rename(destination)
    return str(destination)


def _old_order(trainer: Trainer, saved: list[dict[str, Any]]) -> Order:
    """The groups that the Trainer makes, if the saved ones look like them. Shapes alone may not tell them apart."""
    decaying = set(trainer.get_decay_parameter_names(trainer.model))
    trained = [(name in decaying, param) for name, param in trainer.model.named_parameters() if param.requires_grad]
    groups = [{"params": [param for decays, param in trained if decays == wanted]} for wanted in (True, False)]
    groups = given_groups.get(trainer.optimizer, groups)
    fits = [len(group["params"]) for group in saved] == [len(group["params"]) for group in groups]
    is_galores = any("rank" in group for group in saved)
    is_unlike = groups[-1].get("weight_decay", 0) == 0 and saved[-1].get("weight_decay")
    return groups if fits and not is_galores and not is_unlike else trainer.model


def _for_groups(schedule: dict[str, Any], old: list[dict[str, Any]], new: list[dict[str, Any]]) -> dict[str, Any]:
    """A scheduler keeps a value for each group. Each new group has taken an old one's rates, and takes its values."""
    rates = [(group.get("initial_lr"), group["lr"]) for group in old]
    if strays := [group for group in new if (group.get("initial_lr"), group["lr"]) not in rates]:
        raise ValueError(
            f"{strays[0]['param_names'][0]!r} shares a group with weights that were on different schedules, whose "
            f"first and last rates were {rates}; convert with a Trainer that makes the old run's groups"
        )
    numbers = [rates.index((group.get("initial_lr"), group["lr"])) for group in new]
    return schedule | {key: [schedule[key][number] for number in numbers] for key in BY_GROUP if key in schedule}
