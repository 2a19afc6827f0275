"""The fake GPU catches planted faults, and counts as CUDA would."""

import datetime
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from tests import fake_gpu
from tests.distributed.ranks import run_gpu_ranks

pytestmark = pytest.mark.gpu(fake="these test the fake GPU itself")


def ones(device="cuda"):
    return torch.ones(4, device=device)


@pytest.mark.parametrize(
    "planted",
    [
        lambda: ones() + ones("cpu"),
        lambda: ones("cuda:0") * ones("cuda:1"),
        lambda: torch.zeros(()).add_(ones().sum()),
        lambda: ones("cuda:0")[ones("cuda:1").long()],
        lambda: torch._foreach_add_([ones()], [ones("cpu")]),
        lambda: torch.randn(4, device="cuda", generator=torch.Generator()),
    ],
)
def test_a_mix_of_devices_is_refused(planted):
    with pytest.raises(RuntimeError, match=r"on the same device|device type for generator"):
        planted()


def test_the_mixes_that_cuda_allows_work():
    assert (ones() * torch.tensor(2.0))[torch.tensor([1])].to("cuda:1").item() == 2
    norms = torch._foreach_norm([ones("cuda:0"), ones("cuda:1")])
    assert [(norm.device.index, norm.item()) for norm in norms] == [(0, 2), (1, 2)]


@pytest.mark.parametrize(
    "planted",
    [
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: torch.tensor([1.0], device=x.device),
        lambda x: torch.linalg.eigh(x.diag()),
        lambda x: torch.cuda.synchronize(),
        lambda x: torch.cuda.current_stream().record_event().synchronize(),
    ],
)
def test_a_sync_is_counted_and_can_be_refused(planted):
    x = ones()
    with fake_gpu.counting() as counts:
        planted(x)
    assert counts.syncs >= 1
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchronizing"):
            planted(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_sync_in_the_backward_pass_is_counted():
    x = ones().requires_grad_()
    x.register_hook(lambda grad: grad / grad.sum().item())
    loss = x.sum()
    with fake_gpu.counting() as counts:
        loss.backward()
    assert counts.syncs == 1


def test_work_that_does_not_wait_counts_only_launches():
    x, pinned = ones(), ones("cpu").pin_memory()
    with fake_gpu.counting() as counts:
        x.view(2, 2).t().mul_(2)
        torch._foreach_add_([x, x], 1)
        x.copy_(pinned, non_blocking=True)
    assert counts == fake_gpu.Counts(launches=3, syncs=0)


def test_a_copy_to_the_host_is_nan_until_the_host_waits_for_it():
    first = ones().to("cpu", non_blocking=True)
    arrived = torch.cuda.current_stream().record_event()
    second = ones().to("cpu", non_blocking=True)
    assert first.isnan().all()
    arrived.synchronize()
    assert first.tolist() == [1] * 4
    assert second.isnan().all()
    torch.cuda.synchronize()
    assert second.tolist() == [1] * 4


def test_the_device_sees_its_own_copy_to_the_host():
    assert ones().to("cpu", non_blocking=True).to("cuda", non_blocking=True).sum().item() == 4


def test_fresh_memory_is_nan():
    assert torch.empty(4, device="cuda").isnan().all()


def test_each_device_counts_its_own_bytes():
    before = [torch.cuda.memory_allocated(index) for index in (0, 1)]
    for index in (0, 1):
        torch.cuda.reset_peak_memory_stats(index)
    kept = torch.ones(1000, device="cuda:1").cumsum(0)
    assert torch.cuda.max_memory_allocated(0) == before[0]
    assert torch.cuda.max_memory_allocated(1) - before[1] == 2 * kept.nbytes
    assert torch.cuda.memory_allocated(1) - before[1] == kept.nbytes


def test_a_device_has_random_numbers_of_its_own():
    host_state, device_state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = (torch.dropout(torch.ones(64, device="cuda"), 0.5, True) for _ in range(2))
    assert not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), host_state)
    torch.cuda.set_rng_state(device_state)
    assert torch.equal(torch.dropout(torch.ones(64, device="cuda"), 0.5, True), first)


def test_a_child_process_has_it_too():
    code = "import torch; print(torch.ones(1, device='cuda:1').device)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "cuda:1\n"


def _sum_over_ranks():
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(ones("cpu"))
    dist.all_reduce(total := ones())
    return total.device.index, total.tolist()


def test_nccl_takes_only_the_devices_tensors():
    assert run_gpu_ranks(_sum_over_ranks) == [(0, [2] * 4), (1, [2] * 4)]


def _reduce_in_two_groups(is_swapped):
    groups = [dist.new_group(timeout=datetime.timedelta(seconds=2)) for _ in range(2)]
    for group in reversed(groups) if is_swapped and dist.get_rank() else groups:
        dist.all_reduce(ones(), group=group, async_op=True)
    return len(sys.modules["tests.fake_gpu.nccl"].log)


def test_ranks_that_order_their_collectives_differently_hang():
    assert run_gpu_ranks(_reduce_in_two_groups, is_swapped=False) == [2, 2]
    with pytest.raises(AssertionError, match=r"Timed out|Connection closed"):
        run_gpu_ranks(_reduce_in_two_groups, is_swapped=True)
