"""GaLore and 8-bit AdamW on a GPU, beside torch's fused AdamW, at the shapes of Llama-7B's blocks."""

import statistics
import time

import pytest
import torch

import altopt
from tests.variants import activate

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["triton", "cuda"])
def backend(request, monkeypatch, device):
    for variant in activate(request.param, monkeypatch):
        yield variant.name


def with_gradients(shapes, dtype, device):
    params = [torch.nn.Parameter(0.02 * torch.randn(shape, dtype=dtype, device=device)) for shape in shapes]
    for param in params:
        param.grad = 1e-3 * torch.randn_like(param)
    return params


def llama_blocks(count, toy, device):
    width, hidden = (32, 88) if toy else (4096, 11008)
    shapes = [(width, width)] * 4 + [(hidden, width)] * 2 + [(width, hidden)]
    return with_gradients(shapes[3:] if toy else shapes * count, torch.bfloat16, device)


def steady_galore(params, backend, toy, **keys):
    """Past its first and only refresh."""
    group = {"params": params, "rank": 8 if toy else 128, "update_proj_gap": 10**9, "scale": 0.25, **keys}
    optimizer = altopt.AdamW8bit([group], backend=backend, **({"min_8bit_size": 256} if toy else {}))
    optimizer.step()
    return optimizer


def host_seconds(optimizer, device):
    """How long `step` takes to return. Where that is the whole time, Python is the limit and not the kernels."""
    times = []
    for _ in range(9 if device.type == "cuda" else 1):
        torch.get_device_module(device).synchronize(device)
        start = time.perf_counter()
        optimizer.step()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@pytest.mark.parametrize("blocks", [1, 8])
def test_bar_galore_step(side_by_side, toy, device, backend, blocks):
    params = llama_blocks(blocks, toy, device)
    ours, theirs = steady_galore(params, backend, toy), torch.optim.AdamW(params, fused=True)
    seconds = side_by_side.time(
        {"altopt": ours.step, "fused AdamW": theirs.step}, warmup=1 if toy else 3, device=device
    )
    side_by_side.bar("time / fused AdamW", side_by_side.ratio("altopt", "fused AdamW"), at_most=1.0)
    side_by_side.figure("GB/s, at 6 bytes a weight", 6e-9 * sum(map(torch.numel, params)) / seconds["altopt"])
    side_by_side.figure("ms on the host", 1e3 * host_seconds(ours, device))


def test_bar_residual(side_by_side, toy, device, backend):
    params = llama_blocks(4, toy, device)
    steps = {"residual": steady_galore(params, backend, toy, residual=True).step}
    side_by_side.time(steps | {"plain": steady_galore(params, backend, toy).step}, device=device)
    side_by_side.bar("time / without the residual", side_by_side.ratio("residual", "plain"), at_most=1.3)


def test_plain_8bit_step(side_by_side, toy, device, backend):
    params = llama_blocks(4, toy, device)
    ours, theirs = altopt.AdamW8bit(params, backend=backend), torch.optim.AdamW(params, fused=True)
    side_by_side.time({"altopt": ours.step, "fused AdamW": theirs.step}, warmup=1 if toy else 3, device=device)
