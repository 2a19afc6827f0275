"""The scaled optimizers under DDP and FSDP2, and their distributed checkpoints."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import altopt
from altopt.lora import step as pair_step
from altopt.optim.shards import is_dtensor, local
from tests.distributed.ranks import run_ranks
from tests.training import assert_identical, relative_error

IDLE = 3


class Adapted(nn.Module):
    def __init__(self, width, rank):
        super().__init__()
        self.lora_A, self.lora_B = nn.Linear(width, rank, bias=False), nn.Linear(rank, width, bias=False)

    def forward(self, x):
        return x + self.lora_B(self.lora_A(x))


def build():
    """On two or three ranks the shards are uneven, and those of the rank-1 adapter and of the head are empty."""
    torch.manual_seed(0)
    model = altopt.add_moe_lora(nn.Sequential(nn.Linear(7, 7)), ["0"], num_experts=4, rank=2)
    with torch.no_grad():
        model[0].moe_lora.lora_B.normal_(std=0.3)
        model[0].moe_lora.gate[IDLE] = -5  # The inputs are positive.
    model.extend([Adapted(7, 5), Adapted(7, 1), Adapted(7, 2), nn.Linear(7, 1)])
    model[3].lora_A.requires_grad_(False)
    return model


def whole(tensor):
    return (tensor.full_tensor() if is_dtensor(tensor) else tensor).detach().clone()


def train(name, wrap, steps, save=None, load=None, in_backward=False):
    """Returns each parameter's total update, and the optimizer's local state."""
    rank, world = (dist.get_rank(), dist.get_world_size()) if wrap else (0, 1)
    model = build()
    start = [whole(param) for param in model.parameters()]
    if wrap == "fsdp":
        for module in (*model, model):
            fully_shard(module)
    wrapped = nn.parallel.DistributedDataParallel(model) if wrap == "ddp" else model
    groups = altopt.lora_param_groups(wrapped, b_lr_ratio=2)
    optimizer = getattr(altopt, name)(groups, 0.01, optimizer_reg=1e-3, weight_decay=0.1)
    if load:
        state = dict(zip(("model", "optimizer"), get_state_dict(wrapped, optimizer), strict=True))
        dcp.load(state, checkpoint_id=load)
        set_state_dict(wrapped, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    with altopt.step_in_backward(optimizer) if in_backward else contextlib.nullcontext():
        for step in steps:
            x = torch.rand(24, 7, generator=torch.Generator().manual_seed(step)).chunk(world)[rank]
            (wrapped(x) - x.sum(1, keepdim=True).sin()).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    if save:
        dcp.save(dict(zip(("model", "optimizer"), get_state_dict(wrapped, optimizer), strict=True)), checkpoint_id=save)
    for param, state in optimizer.state.items():
        assert state.get("exp_avg", local(param)).shape == local(param).shape
    counts = optimizer.state[model[0].moe_lora.lora_A]["step"]
    return [whole(param) - old for param, old in zip(model.parameters(), start, strict=True)], counts


@functools.cache
def in_one_process(name, steps):
    return train(name, None, range(steps))


def assert_like_one_process(results, name, steps):
    expected, counts = in_one_process(name, steps)
    assert counts[IDLE] == 0
    assert counts.max() == steps
    for result in results:
        assert_identical(result, results[0])
    assert torch.equal(results[0][1], counts)
    for found, wanted in zip(results[0][0], expected, strict=True):
        assert relative_error([found], [wanted]) < 1e-3 if wanted.any() else not found.any()


@pytest.mark.parametrize("name", ["ScaledAdamW", "ScaledSGD"])
@pytest.mark.parametrize(("wrap", "world"), [("ddp", 2), ("ddp", 3), ("fsdp", 2), ("fsdp", 3)])
def test_ranks_match_one_process_and_each_other(name, wrap, world):
    assert_like_one_process(run_ranks(world, train, name, wrap, range(4)), name, 4)


def test_stepping_during_backward_under_fsdp():
    assert_like_one_process(run_ranks(2, train, "ScaledAdamW", "fsdp", range(3), in_backward=True), "ScaledAdamW", 3)


@pytest.mark.parametrize("name", ["ScaledAdamW", "ScaledSGD"])
def test_saved_on_two_ranks_and_resumed_on_one_and_on_three(name, tmp_path):
    run_ranks(2, train, name, "fsdp", range(2), save=tmp_path)
    for world in (1, 3):
        assert_like_one_process(run_ranks(world, train, name, "fsdp", range(2, 4), load=tmp_path), name, 4)


def step_bfloat16(sharded, bucket):
    """Returns the weights after steps on given gradients, and the number of collectives in them."""
    model = build().bfloat16()
    if sharded:
        fully_shard(model)
    optimizer = altopt.ScaledAdamW(altopt.lora_param_groups(model), 1e-3)
    with (
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
        mock.patch.object(pair_step, "BUCKET_ELEMENTS", bucket),
    ):
        for _ in range(2):
            for param in (param for param in model.parameters() if param.requires_grad):
                grad = torch.randn(param.shape).bfloat16()
                param.grad = (
                    torch.distributed.tensor.distribute_tensor(grad, param.device_mesh, param.placements)
                    if sharded
                    else grad
                )
            optimizer.step()
    return [whole(param) for param in model.parameters()], gather.call_count


@pytest.mark.parametrize(("bucket", "collectives"), [(pair_step.BUCKET_ELEMENTS, 1), (80, 3)])
def test_shards_round_as_one_process_does_with_one_collective_a_bucket(bucket, collectives):
    expected, _ = step_bfloat16(False, bucket)
    for weights, count in run_ranks(3, step_bfloat16, True, bucket):
        assert_identical(weights, expected)
        assert count == 2 * collectives


def save_sharded(path):
    altopt.lora.save_moe_lora(fully_shard(build()), path)


def test_sharded_experts_are_saved_whole(tmp_path):
    run_ranks(2, save_sharded, path := tmp_path / "experts.safetensors")
    model = build()
    for param in model.parameters():
        param.data.add_(param.requires_grad)
    assert_identical(altopt.lora.load_moe_lora(model, path).state_dict(), build().state_dict())
