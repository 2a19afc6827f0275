"""The low-rank backward pass under DDP and FSDP2."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import altopt
from tests.distributed.ranks import run_ranks
from tests.low_rank.models import Routed, for_experts, galore, language_model, loss_of, tokens
from tests.networks import movement, weights
from tests.training import assert_identical, relative_error


def prepared(mode, tied=False, reentrant=None, ddp=None, fsdp=None, **keys):
    model = language_model(tied=tied)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    if mode in ("fsdp", "hsdp"):
        shape, names = ((dist.get_world_size(),), None) if mode == "fsdp" else ((2, 1), ("replicas", "shards"))
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        for module in [*model.model.layers, model]:
            fully_shard(module, mesh=mesh, **fsdp or {})
    optimizer = galore(model, **keys)
    if mode == "ddp first":
        model = DistributedDataParallel(model, **ddp or {})
    handle = altopt.low_rank_backward(model, optimizer) if mode != "ordinary" else None
    if mode == "ddp":
        model = DistributedDataParallel(model, bucket_cap_mb=1e-4, **ddp or {})
    return model, optimizer, handle


def train(model, optimizer, steps, parts=1, clip=None, loss=loss_of, scaler=None):
    """Part `p` of a step is the same rows, however many processes share it."""
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for step in steps:
        for part in range(parts):
            with model.no_sync() if part < parts - 1 and hasattr(model, "no_sync") else contextlib.nullcontext():
                scaler.scale(loss(model, tokens(step, part * world + rank, parts * world)) / parts).backward()
        if clip:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return weights(model)


def trajectory(mode, setup=None, **loop):
    model, optimizer, _ = prepared(mode, **setup or {})
    return train(model, optimizer, range(7), **loop)


def assert_follows(results, expected, tolerance=1e-3, tied=False):
    for result in results[1:]:
        assert_identical(result, results[0])
    start = weights(language_model(tied=tied))
    assert relative_error(movement(results[0], start), movement(expected, start)) < tolerance


@pytest.mark.parametrize(
    ("mode", "world", "setup"),
    [
        ("ddp", 2, {}),
        ("ddp first", 3, {"proj_type": "reverse_std"}),
        ("ddp", 2, {"reentrant": True, "ddp": {"gradient_as_bucket_view": True}}),
        ("ddp", 2, {"ddp": {"find_unused_parameters": True}}),
        ("ddp first", 2, {"ddp": {"static_graph": True}}),
        ("fsdp", 2, {}),
        ("fsdp", 3, {"proj_type": "reverse_std", "reentrant": False}),
        ("fsdp", 2, {"proj_type": "full", "options": {"eps": 1e-4}}),
        ("hsdp", 2, {}),
    ],
)
def test_ranks_agree_and_follow_ordinary_galore_in_one_process(mode, world, setup):
    assert_follows(run_ranks(world, trajectory, mode, setup), trajectory("ordinary", setup))


def fused_head(model, ids):
    """The loss, with a head that is no call of its layer."""
    inner = getattr(model, "module", model)
    hook = inner.lm_head.register_forward_hook(lambda head, args, _: args[0] @ head.weight.T)
    with hook:
        return loss_of(model, ids)


@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
@pytest.mark.parametrize("loss", [loss_of, fused_head])
def test_accumulation_clipping_a_scaler_and_a_tied_head(mode, loss):
    loop = {"setup": {"tied": True}, "parts": 2, "clip": 0.1, "loss": loss}
    scaled = run_ranks(2, trajectory, mode, scaler=torch.amp.GradScaler("cpu"), **loop)
    assert_follows(scaled, trajectory("alone", **loop), tied=True)


def test_fsdp_computes_in_bf16():
    setup = {"fsdp": {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}}
    results = run_ranks(2, trajectory, "fsdp", setup)
    assert_identical(*results)
    model = language_model()
    before = loss_of(model, tokens(0))
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(results[0]), model.parameters())
    assert loss_of(model, tokens(0)) < before


def values_sent(mode):
    """In a pass under `no_sync`, if there is that, and in one that averages."""
    model, optimizer, _ = prepared(mode)
    if mode == "ddp":
        model.register_comm_hook(None, allreduce_hook)  # DDP's own messages do not pass through Python.
    train(model, optimizer, range(2))
    counts = []
    for context in (getattr(model, "no_sync", contextlib.nullcontext), contextlib.nullcontext):
        names = [
            name for name in ("all_reduce", "reduce_scatter_tensor", "reduce_scatter_single") if hasattr(dist, name)
        ]
        with context(), contextlib.ExitStack() as stack:
            spies = [stack.enter_context(mock.patch.object(dist, name, wraps=getattr(dist, name))) for name in names]
            loss_of(model, tokens(2)).backward()
        calls = [(*call.args, *call.kwargs.values()) for spy in spies for call in spy.call_args_list]
        counts.append(sum(max(each.numel() for each in call if torch.is_tensor(each)) for call in calls))
    return counts


@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
def test_a_steady_step_sends_only_projections(mode):
    params = list(language_model().parameters())
    needed = sum(4 * max(param.shape) + 1 if param.ndim == 2 else len(param) for param in params)
    assert run_ranks(2, values_sent, mode)[0] == [0 if mode == "ddp" else needed, needed]


ROUTES = [([0, 1], [2]), ([], [1, 0]), ([1, 2], [2, 1]), ([0], [0]), ([2, 1], []), ([0, 2], [1])]


def routed(parts):
    model = Routed()
    altopt.low_rank_backward(model, optimizer := for_experts(model, gap=2))
    model, rank = DistributedDataParallel(model, find_unused_parameters=True), dist.get_rank()
    for step, routes in enumerate(ROUTES):
        if parts == 2:
            with model.no_sync():
                (0 * model(step, [])).backward()
        model(2 * step + rank, routes[rank]).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 0:
            first = weights(model)
    return first, weights(model), [optimizer.state.get(each.weight, {}).get("step") for each in model.module.experts]


@pytest.mark.parametrize("parts", [1, 2])
def test_ranks_may_use_other_weights_in_another_order(parts):
    results = run_ranks(2, routed, parts)
    assert_identical(*results)
    first, _, counts = results[0]
    assert counts == [4, 5, 4, None]
    model = Routed()
    ((model(0, ROUTES[0][0]) + model(1, ROUTES[0][1])) / 2).backward()
    for_experts(model).step()
    assert relative_error(movement(first, weights(Routed())), movement(weights(model), weights(Routed()))) < 1e-3


def resumed(mode, folder):
    model, optimizer, _ = prepared(mode)
    train(model, optimizer, range(2))
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)
    expected = train(model, optimizer, range(2, 5))
    model, optimizer, _ = prepared(mode)
    dcp.load(state := dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    assert_identical(train(model, optimizer, range(2, 5)), expected)


@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
def test_a_distributed_checkpoint_resumes_exactly(mode, tmp_path):
    run_ranks(2, resumed, mode, tmp_path)


def removed_halfway(mode):
    model, optimizer, handle = prepared(mode)
    train(model, optimizer, range(2))
    loss_of(model, tokens(2, dist.get_rank(), 2)).backward()
    handle.remove()
    optimizer.step()
    optimizer.zero_grad()
    return train(model, optimizer, range(3, 7))


@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
def test_after_remove_whole_gradients_are_averaged_again(mode):
    assert_follows(run_ranks(2, removed_halfway, mode), trajectory("ordinary"))


def compiled():
    model, optimizer, _ = prepared("ddp first")
    return train(torch.compile(model, backend="aot_eager"), optimizer, range(7))


def test_a_compiled_model_under_ddp():
    assert_follows(run_ranks(2, compiled), trajectory("ordinary"))


def refusals():
    model, optimizer, _ = prepared("ddp")
    with pytest.raises(RuntimeError, match="cannot follow DDP's join"), model.join():
        train(model, optimizer, range(1))
    model, optimizer, _ = prepared("alone")
    loss_of(model, tokens(0)).backward()
    with pytest.raises(RuntimeError, match="To average it, wrap"):
        dist.all_reduce(model.lm_head.weight.grad)


def test_what_cannot_keep_ranks_together_is_refused():
    run_ranks(2, refusals)
