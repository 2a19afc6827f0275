"""examples/lion.py: what an optimizer gets from the core without asking."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import altopt
from examples import lion
from examples.lion import Lion
from tests.distributed.ranks import run_ranks
from tests.networks import Network, batch, weights
from tests.training import assert_identical, gradient, parameters, snapshot, through_a_file, train
from tests.variants import each_backend


def run(model, optimizer, steps):
    for step in steps:
        model(batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


def test_it_is_short_and_learns(capsys):
    assert len(Path(lion.__file__).read_text("utf-8").splitlines()) < 100
    runpy.run_path(lion.__file__, run_name="__main__")
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert losses[-1] < losses[0] / 100


@each_backend
def test_it_follows_the_papers_formula(variant):
    (weight,) = parameters((9, 40), device=variant.device)
    expected, momentum = weight.detach().cpu().double(), 0
    train(Lion([weight], 0.01, weight_decay=0.1, backend=variant.name), 5)
    for step in range(5):
        grad = gradient((9, 40), step).double()
        expected = (expected - 0.01 * (0.9 * momentum + 0.1 * grad).sign()) * (1 - 0.01 * 0.1)
        momentum = 0.99 * momentum + 0.01 * grad
    torch.testing.assert_close(weight.detach().cpu(), expected.float())


def test_it_resumes_bit_for_bit():
    first, second = (Lion(parameters((9, 40), (7,), dtype=torch.bfloat16), 1e-3) for _ in range(2))
    train(first, 3), train(second, 3)
    second.state.clear()
    second.load_state_dict(through_a_file(first.state_dict()))
    train(first, range(3, 6)), train(second, range(3, 6))
    assert_identical(snapshot(second), snapshot(first))


def test_it_steps_during_backward():
    ours, plain = Network(), Network()
    with altopt.step_in_backward(optimizer := Lion(ours.parameters(), 1e-3)):
        ours(batch(0)).backward()
        assert all(param.grad is None for param in ours.parameters())
        optimizer.step()
        found = run(ours, optimizer, [1, 2])
    assert_identical(found, run(plain, Lion(plain.parameters(), 1e-3), range(3)))


def sharded_half(folder, saves):
    model = fully_shard(Network())
    optimizer = Lion(model.parameters(), 1e-3)
    run(model, optimizer, range(2 * saves))
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    (dcp.save if saves else dcp.load)(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return run(model, optimizer, range(2, 4))


def test_it_shards_and_reshards(tmp_path):
    expected = run(model := Network(), Lion(model.parameters(), 1e-3), range(4))
    for world, saves in ((2, True), (3, False)):
        torch.testing.assert_close(run_ranks(world, sharded_half, tmp_path, saves)[0], expected)


def test_its_options_are_checked():
    with pytest.raises(ValueError, match=r"betas\[1\]"):
        Lion(parameters((3,)), betas=(0.9, 0.0))
