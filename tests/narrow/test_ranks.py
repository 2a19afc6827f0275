"""Narrow weights among several processes."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import altopt
from tests.distributed.ranks import run_gpu_ranks, run_ranks
from tests.narrow.models import OPTIONS, saved


def network(seed, dtype=torch.float32):
    torch.manual_seed(seed)
    layers = nn.Embedding(50, 24), nn.Linear(24, 70), nn.Tanh(), nn.Linear(70, 24), nn.Linear(24, 6)
    return nn.Sequential(*layers).to(dtype)


def train(model, optimizer, part=0, parts=1):
    for step in range(5):
        ids = torch.randint(50, (64,), generator=torch.Generator().manual_seed(step)).chunk(parts)[part]
        model(ids.to(next(model.parameters()).device)).sin().mean().backward()
        optimizer.step(), optimizer.zero_grad()
        if part == 0:
            model.state_dict()


def replica(order, dtype=torch.float32, device="cpu"):
    """Each process starts from other weights, which DDP replaces by the first one's."""
    model, options = network(rank := dist.get_rank(), dtype), OPTIONS | {"weight_bits": 8}
    if order == "quantize":
        wrapped = DistributedDataParallel(altopt.quantize(model, 8).to(device))
        assert sum(each.buffer().numel() for each in wrapped.reducer._get_zeros_like_grad_buckets()) < 300
    elif order == "wrap":
        wrapped = DistributedDataParallel(model)
    else:
        wrapped = DistributedDataParallel(nn.Sequential(altopt.quantize(model, 8)))
        options["target_modules"] = ["0.1", "0.3"]
    train(wrapped, altopt.prepare(wrapped, 1e-2, **options), rank, 2)
    result = saved(model)
    altopt.restore(wrapped)
    with pytest.raises(RuntimeError, match="wrap the model anew"):
        wrapped(torch.zeros(1, dtype=torch.long))
    return result


def every_order():
    return [*map(replica, ("quantize", "wrap", "wrap more than was quantized")), replica("quantize", torch.bfloat16)]


def test_replicas_stay_identical_and_train_as_one_process():
    first, second = run_ranks(2, every_order)
    assert all(map(torch.equal, first, second))
    start = saved(model := network(0))
    train(model, altopt.prepare(model, 1e-2, weight_bits=8, **OPTIONS))
    for result in first[:3]:
        assert (result - saved(model)).norm() < 1e-2 * (saved(model) - start).norm()


@pytest.mark.gpu(needs=2)
def test_replicas_on_gpus_stay_identical():
    assert torch.equal(*run_gpu_ranks(replica, "quantize", torch.bfloat16, "cuda"))


def refusals():
    with pytest.raises(ValueError, match="narrow weights cannot be sharded"):
        fully_shard(altopt.quantize(network(0)))
    with pytest.raises(ValueError, match=r"0\.weight is sharded, and narrow weights cannot be sharded"):
        altopt.prepare(fully_shard(network(0)), 1e-2, weight_bits=4, **OPTIONS)
    model = DistributedDataParallel(altopt.quantize(network(0)))
    with pytest.raises(RuntimeError, match="only low_rank_backward averages"):
        train(model, altopt.prepare(model, 1e-2, low_rank_backward=False, **OPTIONS))


def test_what_cannot_work_is_refused_on_every_rank():
    run_ranks(2, refusals)
