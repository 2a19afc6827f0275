"""The low-rank backward pass under DDP and FSDP2."""

import contextlib
import copy
from types import SimpleNamespace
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
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

import altopt
from altopt.low_rank.gradient import projection_of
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
        names = [name for name in dir(dist) if name == "all_reduce" or name.startswith("reduce_scatter")]
        with context(), contextlib.ExitStack() as stack:
            spies = [stack.enter_context(mock.patch.object(dist, name, wraps=getattr(dist, name))) for name in names]
            loss_of(model, tokens(2)).backward()
        calls = [(*call.args, *call.kwargs.values()) for spy in spies for call in spy.call_args_list]
        tensors = [[torch.cat(each) if type(each) is list else each for each in call] for call in calls]
        counts.append(sum(max(each.numel() for each in call if torch.is_tensor(each)) for call in tensors))
    return counts


@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
def test_a_steady_step_sends_only_projections(mode):
    params = list(language_model().parameters())
    needed = sum(4 * max(param.shape) + 1 if param.ndim == 2 else len(param) for param in params)
    needed += 2 * 4 * (mode == "fsdp")  # Both tables have an odd number of rows.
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


def logged_collectives():
    """A context that lists each collective's name and size."""
    log, stack = [], contextlib.ExitStack()

    def logging(name, function):
        def call(*args, **kwargs):
            log.append((name, max(each.numel() for each in tree_leaves((args, kwargs)) if torch.is_tensor(each))))
            return function(*args, **kwargs)

        return call

    for name in (name for name in dir(dist) if name.startswith(("all_reduce", "all_gather", "reduce_scatter"))):
        stack.enter_context(mock.patch.object(dist, name, logging(name, getattr(dist, name))))
    return stack, log


class TwoRouted(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Routed(), Routed()
        self.experts = nn.ModuleList([*self.first.experts, *self.second.experts])
        self.stem = nn.ModuleList([self.first.stem, self.second.stem])

    def forward(self, seed, route):
        return self.first(seed, route) * self.second(seed, route[:1])


def collectives_of_unlike_ranks(mode):
    model = TwoRouted()
    named = {"experts": model.experts, "stem": model.stem}
    del model.experts, model.stem
    for module in (model.first, model.second, model) if mode == "fsdp" else ():
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    altopt.low_rank_backward(model, optimizer := for_experts(SimpleNamespace(**named), gap=2))
    if mode == "ddp":
        model = DistributedDataParallel(model, find_unused_parameters=True, bucket_cap_mb=1e-5)
    context, log = logged_collectives()
    with context:
        for step, routes in enumerate(ROUTES):
            model(2 * step + dist.get_rank(), routes[dist.get_rank()]).backward()
            optimizer.step(), optimizer.zero_grad()
    return log, weights(model)


def test_collectives_have_one_order_though_ranks_use_other_weights():
    results = {mode: run_ranks(2, collectives_of_unlike_ranks, mode) for mode in ("ddp", "fsdp")}
    for first, second in results.values():
        assert_identical(first, second)
    start = weights(TwoRouted())
    assert relative_error(*(movement(each[0][1], start) for each in results.values())) < 1e-3


def with_an_idle_expert():
    model = Routed()
    altopt.low_rank_backward(model, optimizer := for_experts(model, gap=9))
    model, counts = DistributedDataParallel(model, find_unused_parameters=True), []
    for step in range(4):
        context, log = logged_collectives()
        with context, model.no_sync():
            model(4 * step + dist.get_rank(), [0, 1, 2] + [3] * (step == 2)).backward()
        counts.append(len(log))
        model(4 * step + 2 + dist.get_rank(), [0, 1, 2] + [3] * (step == 2 and dist.get_rank())).backward()
        optimizer.step(), optimizer.zero_grad()
        if step == 1:
            before = copy.deepcopy(model.module)
    return counts, before.state_dict(), optimizer.state[model.module.experts[3].weight]


def test_an_idle_weight_makes_no_step_a_refresh_and_wakes_with_the_mean_gradient():
    results = run_ranks(2, with_an_idle_expert)
    assert_identical(*results)
    counts, before, state = results[0]
    assert counts[0]
    assert counts[1:] == [0, 0, 0]
    (model := Routed()).load_state_dict(before)
    (sum(model(seed, [0, 1, 2, 3]) for seed in (8, 9, 11)) / 2).backward()
    (optimizer := for_experts(model)).step()
    torch.testing.assert_close(state, optimizer.state[model.experts[3].weight], rtol=1e-3, atol=1e-5)


def groups_used():
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
        model, optimizer, _ = prepared("ddp", ddp={"process_group": (own := dist.new_group([0, 1]))})
        train(model, optimizer, range(2))
    return {call.kwargs["group"] is own for call in spy.call_args_list}


def test_every_message_goes_through_the_jobs_own_group_and_so_has_its_timeout():
    assert run_ranks(2, groups_used) == [{True}, {True}]


def gradients_under_fsdp(proj_type):
    model, optimizer, _ = prepared("fsdp", proj_type=proj_type)
    train(model, optimizer, range(1))
    loss_of(model, tokens(1, dist.get_rank(), 3)).backward()
    for param in model.parameters():
        grad, whole = param.grad, param.grad.full_tensor()
        assert (type(grad), grad.placements) == (DTensor, param.placements)
        torch.testing.assert_close(grad.to_local().clone(), whole.chunk(3)[dist.get_rank()])
        torch.testing.assert_close(grad.norm().full_tensor(), whole.norm())
        torch.testing.assert_close(grad.add_(grad.clone()).mul_(0.25).full_tensor(), whole / 2)
    return [bool(projection_of(param.grad)) == (param.ndim == 2) for param in model.parameters()]


@pytest.mark.parametrize("proj_type", ["std", "full"])
def test_under_fsdp_a_projected_gradient_is_a_dtensor_like_any_other(proj_type):
    assert all(map(all, run_ranks(3, gradients_under_fsdp, proj_type)))


def sharded_afterwards():
    """Accelerate shards a model whose optimizer exists, and then puts the shards in the optimizer's groups."""
    model, optimizer, _ = prepared("alone")
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    for group in optimizer.param_groups:
        group["params"] = list(map(model.get_parameter, group["param_names"]))
    result = train(model, optimizer, range(7))
    loss_of(model, tokens(0)).backward()
    assert projection_of(model.lm_head.weight.grad)
    return result


def test_it_follows_a_model_that_is_sharded_afterwards():
    assert_follows(run_ranks(2, sharded_afterwards), trajectory("ordinary"))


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


@pytest.mark.slow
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


def trained_copy():
    model, optimizer, _ = prepared("ddp")
    train(model, optimizer, range(1))
    return train(twin := copy.deepcopy(model), torch.optim.SGD(twin.parameters(), 0.1), range(1, 3))


def test_a_copy_of_the_wrapper_averages_all_its_gradients():
    assert_identical(*run_ranks(2, trained_copy))
