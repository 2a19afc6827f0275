"""Checkpoints of every format version, which each later version must open and continue from.

`python -m tests.optim.test_stored_checkpoints` writes those that the current version lacks.
Never rewrite one of a released version.
"""

from pathlib import Path

import pytest
import torch

import altopt
from altopt.optim.saved_groups import FORMAT_VERSION
from tests.optim.cases import CASES
from tests.training import params_of, relative_error, snapshot, train

FOLDER = Path(__file__).parent / "checkpoints"
STEPS_BEFORE, STEPS_AFTER = range(4), range(4, 6)
STORED = sorted(FOLDER.glob("format-*/*.pt"))


def test_every_optimizer_has_a_checkpoint_of_the_current_format():
    assert {path.stem for path in STORED if path.parent.name == f"format-{FORMAT_VERSION}"} == set(CASES)


@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_stored_checkpoint_continues_as_it_did(path):
    stored, optimizer = torch.load(path, weights_only=True), CASES[path.stem](lr=0.5)
    for param, weight in zip(params_of(optimizer), stored["weights"], strict=True):
        param.data.copy_(weight)
    optimizer.load_state_dict(stored["optimizer"])
    # Codes of format 1 are rounded once more when they migrate, and by other random bits from then on.
    migrates = path.parent.name == "format-1" and isinstance(optimizer, altopt.AdamW8bit)
    assert relative_error(train(optimizer, STEPS_AFTER), stored["movement"]) < (0.05 if migrates else 1e-3)


def write_missing():
    for name, build in CASES.items():
        path = FOLDER / f"format-{FORMAT_VERSION}" / f"{name}.pt"
        if not path.exists():
            optimizer = build(backend="reference")
            train(optimizer, STEPS_BEFORE)
            stored = snapshot(optimizer)
            weights = stored.pop("weights")
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save({"weights": weights, "optimizer": stored, "movement": train(optimizer, STEPS_AFTER)}, path)


if __name__ == "__main__":
    write_missing()
