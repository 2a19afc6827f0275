"""Checkpoints of every format version, which each later version must open and continue from.

`python -m tests.optim.test_stored_checkpoints` writes those that the current version lacks.
Never rewrite one of a released version.
"""

import pickle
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


def stored_in_eight_bits():
    stored, optimizer = torch.load(FOLDER / "format-1/galore_adamw_8bit.pt"), CASES["galore_adamw_8bit"]()
    for param, weight in zip(params_of(optimizer), stored["weights"], strict=True):
        param.data.copy_(weight)
    return stored["optimizer"], optimizer, stored["movement"]


def paste_groups(optimizer, saved):
    for live, group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        live.update(group, params=live["params"])


@pytest.mark.parametrize("route", ["pasted", "loaded", "pasted and saved", "pickled"])
def test_old_codes_migrate_once_however_they_arrive(route):
    """`ZeroRedundancyOptimizer` pastes the state into the optimizer once, and the groups before every step."""
    saved, optimizer, movement = stored_in_eight_bits()
    if route == "loaded":
        optimizer.load_state_dict(saved)
    else:
        optimizer.state.update({param: saved["state"][at] for at, param in enumerate(params_of(optimizer))})
    paste_groups(optimizer, saved)
    if route == "pasted and saved":
        assert optimizer.state_dict()["param_groups"][0]["format_version"] == FORMAT_VERSION
    if route == "pickled":
        optimizer.state[params_of(optimizer)[0]]["average"] = torch.ones(2)
        optimizer = pickle.loads(pickle.dumps(optimizer))
    optimizer.register_step_pre_hook(lambda *_: paste_groups(optimizer, saved))
    assert relative_error(train(optimizer, STEPS_AFTER), movement) < 0.05


def test_a_group_that_copies_old_options_is_of_todays_format():
    saved, optimizer, _ = stored_in_eight_bits()
    groups = [
        saved | {"params": live["params"]}
        for saved, live in zip(saved["param_groups"], optimizer.param_groups, strict=True)
    ]
    assert {group["format_version"] for group in altopt.AdamW8bit(groups).param_groups} == {FORMAT_VERSION}


def test_keys_that_became_strings_still_find_their_parameters():
    saved, optimizer, movement = stored_in_eight_bits()
    for stray in ("99", "layer.weight"):
        with pytest.raises(ValueError, match=f"in no group: {stray}"):
            optimizer.load_state_dict(saved | {"state": {stray: saved["state"][0]}})
    optimizer.load_state_dict(saved | {"state": {str(key): entry for key, entry in saved["state"].items()}})
    assert relative_error(train(optimizer, STEPS_AFTER), movement) < 0.05


@pytest.mark.parametrize(("name", "key"), [("galore_residual", "residual_norm"), ("adamw_8bit", "grad_norms")])
def test_state_that_an_option_needs_may_not_be_missing(name, key):
    saved = torch.load(FOLDER / f"format-{FORMAT_VERSION}/{name}.pt")["optimizer"]
    del saved["state"][0][key]
    with pytest.raises(ValueError, match=f"has no '{key}'"):
        CASES[name]().load_state_dict(saved)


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
