"""What an adaptive scheme sends beside DDP's own messages."""

import contextlib
import datetime
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import altopt.vcas
from altopt.vcas import payoff
from tests.distributed.ranks import run_ranks
from tests.training import assert_identical
from tests.vcas import models
from tests.vcas.conftest import FREE
from tests.vcas.test_adaptive import adaptive, run, uneven_loss

free = mock.patch.object(payoff, "_CPU", FREE)


def outcome(model, scheme):
    return scheme.state_dict()["controller"], scheme.act_ratio_sched + scheme.w_ratio_list, [*model.parameters()]


@free
def ranks_that_differ(case):
    (model, scheme), rank, order = adaptive(), dist.get_rank(), []
    wrapped = DistributedDataParallel(model, find_unused_parameters=True, bucket_cap_mb=1e-3)
    wrapped.register_comm_hook(None, allreduce_hook)
    optimizer, all_reduce = torch.optim.SGD(model.parameters(), 0.1), dist.all_reduce

    def logged(tensor, **options):
        order.append(tuple(tensor.shape))
        return all_reduce(tensor, **options)

    def call(block, x):
        skips = {"some-blocks": block is model.blocks[step % 2], "every-block": True}.get(case)
        return x if rank and skips else block(x)

    model.call = call
    with mock.patch.object(dist, "all_reduce", logged):
        for step in range(6):
            with wrapped.no_sync():
                for _ in range(1 + rank * (case == "micro-batches")):
                    uneven_loss(wrapped, 10 * step + rank, samples=31 - 30 * rank).backward()
            uneven_loss(wrapped, 10 * step + 5 + rank).backward()
            optimizer.step()
            if case == "a-pass-alone" and rank:
                run(model, [0])
            optimizer.zero_grad()
    return *outcome(model, scheme), order


@pytest.mark.parametrize("case", ["some-blocks", "every-block", "micro-batches", "a-pass-alone"])
def test_ranks_that_differ_send_in_one_order_and_keep_the_same_ratios(case):
    first, second = run_ranks(2, ranks_that_differ, case)
    assert_identical(first, second)
    assert max(first[1]) < 1
    assert first[3].count(tuple(first[0]["table"].shape)) == 2


@free
def uneven_inputs(is_adaptive):
    model = models.Stack()
    scheme = altopt.vcas.apply(model, adaptive=is_adaptive)
    wrapped, optimizer = DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.1)
    for joins in (True, True, False):
        with wrapped.join() if joins else contextlib.nullcontext():
            for step in range(7 - 6 * dist.get_rank() * joins):
                run(wrapped, [step])
                optimizer.step()
                if not is_adaptive and step % 3 == 0:
                    scheme.adapt(lambda step: uneven_loss(wrapped, step), range(2))
    return [*model.parameters()], min(scheme.w_ratio_list)


@pytest.mark.parametrize("is_adaptive", [True, False])
def test_under_join_each_rank_adapts_alone_and_the_replicas_stay_equal(is_adaptive):
    (first, ratio), (second, other_ratio) = run_ranks(2, uneven_inputs, is_adaptive)
    assert_identical(first, second)
    assert max(ratio, other_ratio) < 1


def one_rank_stalls():
    group = dist.new_group(timeout=datetime.timedelta(seconds=1))
    model, _ = adaptive(process_group=group)
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="1000ms"):
            run(model, [0])
    dist.barrier()


def test_the_exchange_has_the_timeout_of_the_jobs_group():
    run_ranks(2, one_rank_stalls)
