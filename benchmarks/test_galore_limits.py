"""The most that other code gets out of this machine, to read the other figures against."""

import pytest
import torch

from benchmarks import galore_workloads as work

pytestmark = pytest.mark.parametrize("threads", [1, 2], indirect=True, ids="{}-threads".format)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_matrix_rate(side_by_side, toy, threads, dtype):
    side = 64 if toy else 1536
    params = work.weights([(side, side)], dtype)
    times = side_by_side.time(work.two_products(params, side), seconds=0.5)
    side_by_side.figure("GFLOP/s", work.product_flops(params, side) / min(times.values()) / 1e9)


def test_memory_bandwidth(side_by_side, toy, threads):
    target, other = torch.ones(2, 1 << (10 if toy else 25))
    times = side_by_side.time({"read two, write one": lambda: target.add_(other), "read": other.amax}, seconds=0.5)
    side_by_side.figure("GB/s, read two and write one", 3 * target.nbytes / times["read two, write one"] / 1e9)
    side_by_side.figure("GB/s, read", other.nbytes / times["read"] / 1e9)
