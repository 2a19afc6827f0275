"""GaLore and 8-bit AdamW on a GPU, beside torch's fused AdamW, at the shapes of Llama-7B's blocks."""

import statistics
import time

import pytest
import torch

from benchmarks import gpu_workloads as work

pytestmark = pytest.mark.gpu(stage="steps", family="galore")


def llama_blocks(count, toy, device):
    return work.weights(work.llama_block(toy) * (1 if toy else count), device)


def steady_galore(params, backend, toy, **keys):
    return work.steady_galore([{"params": params, **work.galore_keys(toy, **keys)}], backend, toy)


def time_steps(side_by_side, toy, device, optimizers):
    steps = {name: optimizer.step for name, optimizer in optimizers.items()}
    return side_by_side.time(steps, warmup=1 if toy else 3, device=device)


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
    seconds = time_steps(side_by_side, toy, device, {"altopt": ours, "fused AdamW": theirs})
    side_by_side.bar("time / fused AdamW", side_by_side.ratio("altopt", "fused AdamW"), at_most=1.0)
    side_by_side.figure("GB/s, at 6 bytes a weight", 6e-9 * sum(map(torch.numel, params)) / seconds["altopt"])
    side_by_side.figure("ms on the host", 1e3 * host_seconds(ours, device))


def test_bar_residual(side_by_side, toy, device, backend):
    params = llama_blocks(4, toy, device)
    residual, plain = (steady_galore(params, backend, toy, residual=flag) for flag in (True, False))
    time_steps(side_by_side, toy, device, {"residual": residual, "plain": plain})
    # It reads the gradient a second time, so its bytes alone are 8/6 = 1.33 of the plain step's.
    side_by_side.bar("time / without the residual", side_by_side.ratio("residual", "plain"), at_most=1.45)


def test_plain_8bit_step(side_by_side, toy, device, backend):
    params = llama_blocks(4, toy, device)
    ours, theirs = work.adamw_8bit(params, backend, toy), torch.optim.AdamW(params, fused=True)
    time_steps(side_by_side, toy, device, {"altopt": ours, "fused AdamW": theirs})


@pytest.mark.gpu(stage="refresh")
@pytest.mark.parametrize("layer", ["attention", "up", "down"])
def test_bar_refresh_of_one_matrix(side_by_side, toy, device, backend, layer):
    [param] = work.weights([work.llama_shapes(toy)[layer]], device)
    refreshing, steady = (steady_galore([param], backend, toy, update_proj_gap=gap) for gap in (1, work.NEVER))
    time_steps(side_by_side, toy, device, {"refresh": refreshing, "steady step": steady})
    wide = param.shape[0] < param.shape[1]
    tall = (param.grad.T if wide else param.grad).double()
    oracle = steady_galore([param], "reference", toy, update_proj_gap=1)
    oracle.step()
    ours, theirs = (each.state[param]["left_basis" if wide else "right_basis"] for each in (refreshing, oracle))
    most = torch.linalg.eigvalsh(tall.T @ tall)[-ours.shape[1] :].sum()
    share, oracle_share = (float((tall @ basis.double()).square().sum() / most) for basis in (ours, theirs))
    side_by_side.bar("share of the SVD's energy", share, at_least=0.99)
    assert share == pytest.approx(oracle_share, rel=0.01)
