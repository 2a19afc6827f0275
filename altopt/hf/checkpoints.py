"""Rewriting a Trainer's checkpoint that another optimizer left."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer

from altopt._compat import SCHEDULER_LAST_RATES
from altopt.foreign import load_foreign_state
from altopt.foreign.files import optimizer_state_in
from altopt.foreign.matching import Order

_OPTIMIZER, _SCHEDULER = "optimizer.pt", "scheduler.pt"
_BY_GROUP = ("base_lrs", SCHEDULER_LAST_RATES, "lr_lambdas", "min_lrs", "max_lrs")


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
    schedule = _for_groups(schedule, len(optimizer.param_groups))
    saved = optimizer_state_in(source)
    load_foreign_state(optimizer, saved, order=_old_order(trainer, saved["param_groups"]) if order is None else order)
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
    """The Trainer's own two groups, if the saved ones look like them. Shapes alone may not tell them apart."""
    decaying = set(trainer.get_decay_parameter_names(trainer.model))
    trained = [(name in decaying, param) for name, param in trainer.model.named_parameters() if param.requires_grad]
    groups = [{"params": [param for decays, param in trained if decays == wanted]} for wanted in (True, False)]
    fits = [len(group["params"]) for group in saved] == [len(group["params"]) for group in groups]
    return groups if fits and not saved[1].get("weight_decay") and "rank" not in saved[1] else trainer.model


def _for_groups(schedule: dict[str, Any], count: int) -> dict[str, Any]:
    """The scheduler keeps a value for each group, and the new optimizer has other groups."""
    lists = {key: schedule[key] for key in _BY_GROUP if key in schedule}
    for key, values in lists.items():
        if any(value != values[0] for value in values):
            raise ValueError(f"the checkpoint's groups are on different schedules ({key}={values}), not the Trainer's")
    return schedule | {key: values[:1] * count for key, values in lists.items()}
