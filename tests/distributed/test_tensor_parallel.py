"""Plain 8-bit AdamW on DTensors of any placement, against one process."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import altopt
from tests.distributed.ranks import run_ranks
from tests.training import gradient

WORLD = {"tp": 2, "fsdp": 2, "fsdp+tp": 4}


def whole(model):
    return torch.cat(
        [(p.full_tensor() if isinstance(p, DTensor) else p).detach().flatten() for p in model.parameters()]
    )


def laid_out(layout, hidden=96):
    """As torchtitan does it, with a norm whose gradient arrives as partial sums."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(12, 32), nn.LayerNorm(32), nn.Linear(32, hidden), nn.GELU(), nn.Linear(hidden, 32)
    )
    if layout != "alone":
        mesh = init_device_mesh("cpu", (1 + ("fsdp" in layout), 1 + ("tp" in layout)), mesh_dim_names=("dp", "tp"))
    if "tp" in layout:
        plan = {"0": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)), "1": SequenceParallel()}
        parallelize_module(
            model, mesh["tp"], plan | {"2": ColwiseParallel(input_layouts=Shard(1)), "4": RowwiseParallel()}
        )
    return fully_shard(model, mesh=mesh["dp"]) if "fsdp" in layout else model


def prepared(layout, bits, hidden=96, **keys):
    model = laid_out(layout, hidden)
    return model, altopt.AdamW8bit(
        [{"params": model.parameters(), "state_bits": bits, **keys}], 1e-2, min_8bit_size=1024
    )


def run(model, optimizer, steps):
    for step in steps:
        ids = torch.randint(12, (4, 6), generator=torch.Generator().manual_seed(step))
        for half in ids.chunk(2):
            (model(half) - half[..., None] / 12).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return whole(model)


def trajectory(layout, bits, in_backward=False, **keys):
    model, optimizer = prepared(layout, bits, **keys)
    if in_backward:
        altopt.step_in_backward(optimizer, 2)
    return run(model, optimizer, range(6))


def assert_follows_one_process(results, bits, **keys):
    expected = trajectory("alone", bits, **keys)
    assert all(torch.equal(result, results[0]) for result in results)
    error = (results[0] - expected).norm() / (expected - whole(laid_out("alone"))).norm()
    assert error < (1e-3 if bits == 32 else 0.05)


@pytest.mark.parametrize("bits", [32, 8])
@pytest.mark.parametrize("layout", ["tp", "fsdp+tp"])
def test_it_follows_one_process(layout, bits):
    assert_follows_one_process(run_ranks(WORLD[layout], trajectory, layout, bits), bits)


def test_percentile_clipping_and_stepping_during_backward():
    assert_follows_one_process(
        run_ranks(4, trajectory, "fsdp+tp", 32, percentile_clipping=5), 32, percentile_clipping=5
    )
    assert_follows_one_process(run_ranks(2, trajectory, "tp", 32, True), 32)


def save(layout, bits, folder, hidden=96):
    model, optimizer = prepared(layout, bits, hidden)
    run(model, optimizer, range(3))
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)
    return run(model, optimizer, range(3, 6))


def resume(layout, bits, folder, hidden=96):
    model, optimizer = prepared(layout, bits, hidden)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return run(model, optimizer, range(3, 6))


def on(layout, function, *arguments):
    return (
        [function(layout, *arguments)] if layout == "alone" else run_ranks(WORLD[layout], function, layout, *arguments)
    )


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(("saver", "bits"), [("alone", 8), ("tp", 8), ("fsdp+tp", 8), ("fsdp+tp", 32)])
def test_checkpoints_reshard(saver, bits, tmp_path):
    on(saver, save, bits, tmp_path)
    for loader in ("alone", *WORLD):
        assert_follows_one_process(on(loader, resume, bits, tmp_path), bits)


@pytest.mark.parametrize(("bits", "hidden"), [(32, 96), (8, 1024)])
def test_a_run_whose_blocks_no_shard_cuts_resumes_bit_for_bit(bits, hidden, tmp_path):
    expected = on("fsdp+tp", save, bits, tmp_path, hidden)
    assert torch.equal(on("fsdp+tp", resume, bits, tmp_path, hidden)[0], expected[0])


def through_a_full_state_dict():
    options, (model, optimizer) = StateDictOptions(full_state_dict=True), prepared("tp", 8)
    run(model, optimizer, range(3))
    model_state, state = get_state_dict(model, optimizer, options=options)
    model, optimizer = prepared("tp", 8)
    set_state_dict(model, optimizer, model_state_dict=model_state, optim_state_dict=state, options=options)
    return run(model, optimizer, range(3, 6))


def test_a_full_state_dict_resumes():
    assert_follows_one_process(run_ranks(2, through_a_full_state_dict), 8)


def saved_moments(placements, shape):
    place = torch.clone
    if placements:
        place = functools.partial(distribute_tensor, device_mesh=init_device_mesh("cpu", (2, 2)), placements=placements)
    param = nn.Parameter(place(torch.ones(shape)))
    optimizer = altopt.AdamW8bit([param], min_8bit_size=0)
    param.grad = place(gradient(shape, 0) * torch.logspace(0, 1, shape[-1]))
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    state = optimizer.state_dict()
    state["state"][0] = {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in state["state"][0].items()}
    alone = altopt.AdamW8bit([{"params": [nn.Parameter(torch.ones(shape))], "state_bits": 32}])
    alone.load_state_dict(state)
    return alone.state_dict()["state"][0]["exp_avg"]


@pytest.mark.parametrize(
    ("placements", "shape"),
    [([Shard(1), Shard(0)], (37, 51)), ([Shard(2), Shard(2)], (5, 70, 3)), ([Replicate(), Shard(1)], (3, 1001))],
    ids=str,
)
def test_uneven_and_empty_tiles_save_the_moments_of_the_whole(placements, shape):
    expected = 0.1 * gradient(shape, 0) * torch.logspace(0, 1, shape[-1])
    for moment in run_ranks(4, saved_moments, placements, shape):
        assert (moment - expected).norm() < 0.05 * expected.norm()


def refusals():
    partial = DTensor.from_local(torch.ones(4), init_device_mesh("cpu", (dist.get_world_size(),)), [Partial()])
    with pytest.raises(ValueError, match="a sum that is yet to be taken"):
        altopt.AdamW8bit([nn.Parameter(partial)])


def test_a_parameter_that_is_a_sum_is_refused():
    run_ranks(2, refusals)
