"""Muon under DDP and FSDP2, against one process."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import altopt
from altopt.muon import iteration
from tests.distributed.ranks import run_ranks
from tests.distributed.test_galore import run, sharded
from tests.networks import Network, movement, weights
from tests.training import assert_identical, gradient, parameters, relative_error


def network():
    return Network(width=22)


def wrapped(mode, bits=32, **options):
    model = network()
    if mode.startswith(("fsdp", "hsdp")):
        shape, names = ((2, 1), ("replicas", "shards")) if mode == "hsdp" else ((dist.get_world_size(),), None)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        for module in [*model.blocks, model]:
            fully_shard(module, mesh=mesh)
    optimizer = altopt.Muon(altopt.muon_param_groups(model), lr=1e-2, state_bits=bits, **options)
    if mode.endswith("in backward"):
        altopt.step_in_backward(optimizer, 2)
    return DistributedDataParallel(model) if mode == "ddp" else model, optimizer


def trajectory(mode, bits=32, **options):
    return run(*wrapped(mode, bits, **options), range(5), parts=2)


def error(found, expected):
    start = weights(network())
    return relative_error(movement(found, start), movement(expected, start))


@pytest.mark.parametrize(
    ("mode", "world", "options", "tolerance"),
    [
        *((mode, world, {}, 1e-3) for mode in ("ddp", "fsdp", "fsdp in backward") for world in (2, 3)),
        ("hsdp", 2, {}, 1e-3),
        ("ddp", 2, {"bits": 4}, 0.01),
        ("fsdp", 3, {"bits": 8}, 0.05),
        ("fsdp", 3, {"bits": 4}, 0.2),  # The two sides of a block that a shard cuts have scales of their own.
        ("fsdp", 2, {"ns_dtype": torch.bfloat16}, 0.1),
    ],
    ids=str,
)
def test_ranks_agree_and_follow_one_process(mode, world, options, tolerance):
    first, *others = run_ranks(world, trajectory, mode, **options)
    for result in others:
        assert_identical(result, first)
    assert error(first, trajectory("alone", **options)) < tolerance


def test_stepping_during_backward_in_one_process():
    assert error(trajectory("alone in backward"), trajectory("alone")) < 1e-4


def on_given_gradients(shapes, bits, place=torch.clone, one_at_a_time=False):
    """The weights, and the shape of each matrix that this process orthogonalised."""
    params = [torch.nn.Parameter(place(param.detach())) for param in parameters(*shapes)]
    groups = [{"params": [param]} for param in params]
    optimizer, seen, orthogonalise = altopt.Muon(groups, state_bits=bits), [], iteration.orthogonalise

    def watched(buffers, *rest):
        seen.extend(tuple(each.shape) for each in buffers[0])
        orthogonalise(buffers, *rest)

    with mock.patch.object(iteration, "orthogonalise", watched):
        for step in range(3):
            seen.clear()
            for position, param in enumerate(params):
                param.grad = place(gradient(param.shape, step, position))
                if one_at_a_time or param is params[-1]:
                    optimizer.step()
                    optimizer.zero_grad()
    return weights(torch.nn.ParameterList(params)), sorted(seen)


@pytest.mark.parametrize(("bits", "one_at_a_time"), [(8, False), (4, False), (4, True)])
def test_each_matrix_is_orthogonalised_once_and_the_ranks_share_the_work(bits, one_at_a_time):
    """Shards end on the edges of blocks here, so they draw the bits that one process would."""
    shapes = [(96, 64)] * 4 + [(24, 128)] * 4 + [(48, 8, 2, 2), (3, 16, 32)]
    expected, all_matrices = on_given_gradients(shapes, bits)
    results = run_ranks(3, on_given_gradients, shapes, bits, sharded, one_at_a_time)
    assert sorted(shape for _, seen in results for shape in seen) == all_matrices
    for found, seen in results:
        assert len(seen) == 4
        assert {seen.count((96, 64)), seen.count((24, 128))} <= {1, 2}
        start = [param.detach() for param in parameters(*shapes)]
        assert relative_error(movement(found, start), movement(expected, start)) < 1e-4


def save_or_resume(mode, bits, folder, saves):
    model, optimizer = wrapped(mode, bits)
    if saves:
        run(model, optimizer, range(3))
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    (dcp.save if saves else dcp.load)(state, checkpoint_id=folder)
    if not saves:
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return run(model, optimizer, range(3, 5))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(("bits", "tolerance"), [(32, 1e-3), (8, 0.03), (4, 0.1)])
def test_a_distributed_checkpoint_resumes_on_any_number_of_ranks(bits, tolerance, tmp_path):
    expected = run_ranks(3, save_or_resume, "fsdp", bits, tmp_path, saves=True)[0]
    assert error(run_ranks(2, save_or_resume, "fsdp", bits, tmp_path, saves=False)[0], expected) < tolerance
    assert error(save_or_resume("alone", bits, tmp_path, saves=False), expected) < tolerance
