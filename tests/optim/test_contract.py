"""What every optimizer promises."""

import copy
import os
import pickle
import re

import pytest
import torch

import altopt
from tests.optim.cases import each_optimizer
from tests.training import (
    assert_finite,
    assert_identical,
    give_gradients,
    parameters,
    params_of,
    relative_error,
    snapshot,
    train,
)
from tests.variants import on

pytestmark = each_optimizer


@on("cpp", "triton", "cuda")
def test_backends_follow_the_oracle(build, variant):
    optimizer = build(device=variant.device, backend=variant.name)
    assert optimizer.backend is None
    assert relative_error(train(optimizer, 2), train(build(backend="reference"), 2)) < 2e-3
    assert optimizer.backend == variant.name


def test_auto_takes_the_compiled_kernels(build):
    optimizer = build()
    train(optimizer, 1)
    assert optimizer.backend == "cpp"


def test_a_backend_that_cannot_run_says_why_and_changes_nothing(build):
    with pytest.raises(ValueError, match="backend must be"):
        build(backend="fast")
    optimizer = build(backend="cuda")
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=r"backend 'cuda' cannot run: .*(nvcc|GPU|cuda tensors)"):
        train(optimizer, 1)
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_step_changes_only_weights_and_state(build, dtype):
    optimizer = build(dtype)
    params = params_of(optimizer)
    for step in range(2):
        give_gradients(optimizer, step)
        grads = [param.grad.clone() for param in params]
        groups = copy.deepcopy(optimizer.state_dict()["param_groups"])
        addresses, versions = [param.data_ptr() for param in params], [param._version for param in params]
        generator = torch.get_rng_state()
        optimizer.step()
        assert_identical([param.grad for param in params], grads)
        assert_identical(optimizer.state_dict()["param_groups"], groups)
        assert_identical(torch.get_rng_state(), generator)
        assert [param.data_ptr() for param in params] == addresses
        assert all(param._version > old for param, old in zip(params, versions, strict=True))


def test_closures_schedulers_and_hooks(build):
    optimizer, calls = build(), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("pre"))
    optimizer.register_step_post_hook(lambda *_: calls.append("post"))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(step == 0))

    def closure():
        calls.append("closure")
        sum(param.sin().sum() for param in params_of(optimizer)).backward()
        return 7.0

    assert optimizer.step(closure) == 7.0
    assert calls == ["pre", "closure", "post"]
    scheduler.step()
    assert not any(moved.any() for moved in train(optimizer, 1))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
def test_a_copy_continues_alike(build, clone):
    optimizer = build(backend="reference")
    train(optimizer, 2)
    twin = clone(optimizer)
    assert_identical(train(twin, range(2, 5)), train(optimizer, range(2, 5)))
    assert twin.backend == "reference"


def test_the_callers_numeric_settings_do_not_reach_the_step(build):
    expected = train(build(), 4)
    optimizer = build()
    give_gradients(optimizer, 0)
    before = [param.detach().clone() for param in params_of(optimizer)]
    for step in range(4):
        give_gradients(optimizer, step)
        torch.set_default_dtype(torch.bfloat16)
        try:
            with torch.autocast("cpu", torch.bfloat16):
                optimizer.step()
        finally:
            torch.set_default_dtype(torch.float32)
    assert_identical([param.detach() - old for param, old in zip(params_of(optimizer), before, strict=True)], expected)


def at_an_odd_address(tensor, past):
    """`past` bytes after an aligned one. safetensors maps weights so, from a file whose header has an odd length."""
    memory = bytearray(tensor.nbytes + 32)
    offset = -torch.frombuffer(memory, dtype=torch.uint8).data_ptr() % 16 + past
    odd = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=offset)
    return odd.view(tensor.shape).copy_(tensor)


@pytest.mark.skipif(
    "asan" in os.environ.get("LD_PRELOAD", ""), reason="like torch's, the kernels load them as they lie"
)
@on("reference", "cpp-avx512", "cpp-avx2", "cpp-portable")
@pytest.mark.parametrize(("dtype", "past"), [(torch.float32, 1), (torch.float32, 14), (torch.bfloat16, 13)])
def test_addresses_that_are_no_multiple_of_an_element_make_no_difference(build, variant, dtype, past):
    aligned, odd = (build(dtype, backend=variant.name) for _ in range(2))
    for step in range(4):
        for optimizer in (aligned, odd):
            give_gradients(optimizer, step)
        for param in params_of(odd):
            param.data, param.grad = at_an_odd_address(param.data, past), at_an_odd_address(param.grad, past)
            state = odd.state[param] if step else {}
            state |= {key: at_an_odd_address(value, past) for key, value in state.items() if torch.is_tensor(value)}
        aligned.step()
        odd.step()
    error = relative_error(*(snapshot(optimizer)["weights"] for optimizer in (odd, aligned)))
    assert error < (1e-3 if dtype is torch.bfloat16 else 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_strides_make_no_difference(build, dtype):
    optimizer = build(dtype)
    for param in params_of(optimizer):
        if param.ndim > 1:
            param.data = param.data.mT.contiguous().mT
    assert relative_error(train(optimizer, 2), train(build(dtype), 2)) < (1e-4 if dtype is torch.float32 else 2e-3)


@pytest.mark.parametrize("poison", [float("nan"), float("inf"), -3e38])
@pytest.mark.parametrize("step", [0, 1, 3], ids=["first", "between refreshes", "at a refresh"])
def test_a_bad_entry_reaches_no_weight_and_is_reported(build, poison, step):
    optimizer = build()
    train(optimizer, step)
    give_gradients(optimizer, step)
    params_of(optimizer)[0].grad[2, 3] = poison
    with pytest.warns(altopt.AltoptWarning, match=re.escape(optimizer.slots()[0].name)):
        optimizer.step()
    assert_finite(optimizer)
    assert all(moved.any() for moved in train(optimizer, range(step + 1, step + 3)))
    assert_finite(optimizer)


def _sparse(param):
    param.grad = param.grad.to_sparse()


def _double(param):
    param.data, param.grad = param.data.double(), None
    param.grad = torch.ones_like(param)


def _expanded(param):
    param.data = param.data[:1].expand(param.shape)


def _resized(param):
    param.data, param.grad = torch.cat([param.data, param.data]), None
    param.grad = torch.ones_like(param)


def _flattened(param):
    param._fsdp_flattened = True


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(_sparse, "sparse"), (_double, "float64"), (_expanded, "share memory"), (_flattened, "FSDP1 or ZeRO.*FSDP2")],
)
def test_a_parameter_that_cannot_be_stepped_is_named_before_any_change(build, spoil, cause):
    optimizer = build()
    train(optimizer, 1)
    position = max(index for index, param in enumerate(params_of(optimizer)) if param.ndim)
    spoil(params_of(optimizer)[position])
    before = snapshot(optimizer)
    with pytest.raises((TypeError, ValueError), match=f"{re.escape(optimizer.slots()[position].name)} .*{cause}"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("bad", [{"lr": -1}, {"lr": float("nan")}, {"lr": "1e-3"}, {"weight_decay": -0.1}])
def test_bad_options_are_refused_whenever_they_appear(build, bad):
    (key,) = bad
    with pytest.raises(ValueError, match=key):
        build(**bad)
    optimizer = build()
    train(optimizer, 1)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=key):
        optimizer.add_param_group({"params": parameters((4, 8), (8, 4)), **bad})
    assert_identical(snapshot(optimizer), before)
    if bad == {"lr": -1}:  # As in torch, a schedule may take the rate below zero.
        return
    optimizer.param_groups[-1].update(bad)
    with pytest.raises(ValueError, match=key):
        optimizer.step()
    assert_identical(snapshot(optimizer)["weights"], before["weights"])


def test_a_resized_parameter_stops_the_step_before_any_change(build):
    optimizer = build()
    train(optimizer, 1)
    if not any("exp_avg" in state for state in optimizer.state.values()):
        pytest.skip("SGD has no moments")
    _resized([param for param in params_of(optimizer) if param.ndim][-1])
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="shape"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_a_missing_gradient_leaves_a_parameter_alone(build):
    optimizer = build()
    give_gradients(optimizer, 0)
    first = params_of(optimizer)[0]
    first.grad, before = None, first.detach().clone()
    optimizer.step()
    assert torch.equal(first, before)


@pytest.mark.parametrize(("half", "lr"), [(torch.bfloat16, 1e-5), (torch.float16, 1e-6)], ids=str)
def test_16_bit_weights_move_as_far_as_fp32_ones(build, half, lr):
    def mean_movement(dtype):
        optimizer = build(dtype, lr=lr, weight_decay=0.0)
        params = params_of(optimizer)
        before = [param.detach().float().clone() for param in params]
        give_gradients(optimizer, 0)
        for _ in range(100):
            optimizer.step()
        return sum(float(((old - p.detach()) * p.grad.sign()).sum()) for p, old in zip(params, before, strict=True))

    assert mean_movement(half) == pytest.approx(mean_movement(torch.float32), rel=0.05)


def test_fp16_weights_with_small_gradients_move_as_fp32_ones(build):
    optimizer = build()
    half, full, weights = (
        torch.cat([part.detach().flatten() for part in parts])
        for parts in (train(build(torch.float16), 3, size=1e-3), train(optimizer, 3, size=1e-3), params_of(optimizer))
    )
    rounding = 3 * torch.finfo(torch.float16).eps / 2 * weights.norm()  # Half a last place in each step.
    assert (half - full).norm() < max(0.03 * full.norm(), rounding)
