"""The time and memory of a local step, beside backpropagation with torch's fused AdamW."""

import pytest
import torch
from torch import nn

import altopt
from altopt.cli.tiny_model import TinyModel
from tests.local.memory import peak_saved_bytes

VOCABULARY = 65
SIZES = {"small": (64, 16, 32), "wide": (256, 8, 128)}
"""Width, rows and tokens. The small size is that of local_quality.py."""
METHODS = {
    "synthetic-head": (altopt.SyntheticGradients, {"synthesizer": "head"}, 1.5),
    "synthetic-mlp": (altopt.SyntheticGradients, {"synthesizer": "mlp"}, 1.5),
    "synthetic-label": (altopt.SyntheticGradients, {"synthesizer": "label"}, 1.5),
    "forward-forward": (altopt.ForwardForward, {}, 2.2),
}


def model_and_ids(size, blocks, toy):
    width, rows, length = (16, 2, 8) if toy else SIZES[size]
    torch.manual_seed(0)
    return TinyModel(VOCABULARY, length, width, blocks), torch.randint(VOCABULARY, (rows, length))


def local_step(name, model, ids):
    build, config, _ = METHODS[name]
    method = build(model, config)
    return lambda: method.step({"input_ids": ids}, ids)


def backpropagation_step(model, ids):
    """Like a local step, it clips the gradients and reads the loss."""
    params = list(model.parameters())
    optimizer = torch.optim.AdamW(params, 1e-4, fused=True)

    def step():
        loss = nn.functional.cross_entropy(model(ids)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", METHODS)
def test_bar_step_time(side_by_side, toy, name, size):
    ours, theirs = local_step(name, *model_and_ids(size, 4, toy)), backpropagation_step(*model_and_ids(size, 4, toy))
    side_by_side.time({name: ours, "backpropagation": theirs}, warmup=3, least_rounds=5)
    side_by_side.bar("time / backpropagation", side_by_side.ratio(name, "backpropagation"), at_most=METHODS[name][2])


@pytest.mark.parametrize("name", METHODS)
def test_bar_saved_activations(side_by_side, toy, name):
    steps = {blocks: local_step(name, *model_and_ids("small", blocks, toy)) for blocks in (12, 3)}
    side_by_side.time({f"{blocks} blocks": step for blocks, step in steps.items()}, seconds=0.1)
    ours = {blocks: peak_saved_bytes(step) for blocks, step in steps.items()}
    theirs = {blocks: peak_saved_bytes(backpropagation_step(*model_and_ids("small", blocks, toy))) for blocks in steps}
    for blocks in steps:
        side_by_side.figure(f"MB saved, {blocks} blocks", ours[blocks] / 1e6)
        side_by_side.figure(f"MB saved by backpropagation, {blocks} blocks", theirs[blocks] / 1e6)
    side_by_side.bar("saved activations, 12 blocks / 3", ours[12] / ours[3], at_most=1.25)
