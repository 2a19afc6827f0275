"""What whole optimizer steps promise on a GPU."""

import warnings

import pytest
import torch

import altopt
from tests.training import assert_identical, give_gradients, parameters, params_of, relative_error, snapshot, train
from tests.variants import HAS_REAL_GPU, on

gpu_backends = on("triton", "cuda")
needs_gpu = pytest.mark.gpu(needs=1)
with_and_without_residual = pytest.mark.parametrize("residual", [False, True], ids=["plain", "residual"])


def build(backend, device, dtype=torch.bfloat16, residual=False, **options):
    width = 320 if HAS_REAL_GPU else 40
    *matrices, plain, bias = parameters(
        (2 * width, width), (width, 2 * width), (width, width), (7,), dtype=dtype, device=device
    )
    groups = [{"params": matrices, "rank": 16, "residual": residual}, {"params": [plain, bias]}]
    return altopt.AdamW8bit(groups, lr=1e-2, min_8bit_size=256, backend=backend, **options)


@gpu_backends
@with_and_without_residual
def test_follows_the_oracle(variant, residual):
    ours, oracle = (
        build(name, variant.device, torch.float32, residual, eps=1e-4) for name in (variant.name, "reference")
    )
    assert relative_error(train(ours, 2), train(oracle, 2)) < 2e-3
    assert ours.backend == variant.name


@needs_gpu
@gpu_backends
@with_and_without_residual
def test_two_runs_are_bit_identical(variant, residual):
    first, second = (build(variant.name, variant.device, residual=residual) for _ in range(2))
    train(first, 4), train(second, 4)
    assert_identical(snapshot(first), snapshot(second))


@needs_gpu
@gpu_backends
@pytest.mark.parametrize("options", [{}, {"residual": True}, {"percentile_clipping": 50}, {"is_paged": True}], ids=str)
def test_a_steady_step_never_waits_for_the_device(variant, options):
    optimizer = build(variant.name, variant.device, **options)
    train(optimizer, 2)
    before = params_of(optimizer)[0].clone()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(params_of(optimizer)[0], before)


@pytest.mark.gpu(real="the fake GPU's streams never overlap")
@gpu_backends
@with_and_without_residual
def test_runs_on_the_current_stream(variant, residual):
    ours, expected = (build(variant.name, variant.device, residual=residual) for _ in range(2))
    train(expected, 3), train(ours, 2)
    give_gradients(ours, 2)
    gradients = [param.grad.clone() for param in params_of(ours)]
    ours.zero_grad(set_to_none=False)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)  # A kernel on any other stream would run before its gradient arrives.
        for param, gradient in zip(params_of(ours), gradients, strict=True):
            param.grad.copy_(gradient)
        ours.step()
    torch.cuda.synchronize()
    assert_identical(snapshot(ours), snapshot(expected))


@pytest.mark.gpu(needs=2)
@gpu_backends
def test_runs_on_a_device_that_is_not_current(variant):
    first, second = (build(variant.name, device, residual=True) for device in ("cuda:0", "cuda:1"))
    assert relative_error(train(second, 3), train(first, 3)) < 1e-2
    assert torch.cuda.current_device() == 0


@needs_gpu
@gpu_backends
@with_and_without_residual
def test_paged_moments_stay_on_the_host_and_change_nothing(variant, residual):
    paged, plain = (build(variant.name, variant.device, residual=residual, is_paged=flag) for flag in (True, False))
    train(paged, 3), train(plain, 3)
    assert all(paged.state[param]["exp_avg"].is_pinned() for param in params_of(paged)[:3])
    assert_identical(params_of(paged), params_of(plain))
    assert_identical(paged.state_dict()["state"], plain.state_dict()["state"])


@pytest.mark.gpu(real="a weight of this size takes minutes to emulate")
@gpu_backends
@with_and_without_residual
def test_a_steady_step_takes_under_a_quarter_of_the_weight(variant, residual):
    (weight,) = parameters((4096, 4096), device=variant.device)
    optimizer = altopt.AdamW8bit([{"params": [weight], "rank": 128, "residual": residual}], backend=variant.name)
    train(optimizer, 2)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - before < weight.nbytes / 4
