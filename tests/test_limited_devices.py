"""Every method on a device like Apple's, which has no fp64 and few factorisations."""

import contextlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import altopt
import altopt.vcas
from altopt.optim import shared_memory
from tests.local.models import METHODS, counting, make, nano, weights
from tests.optim.cases import each_optimizer
from tests.training import parameters, relative_error, through_a_file, train
from tests.vcas.models import Stack, features

FACTORISATIONS = ("eigh", "svd", "qr", "cholesky", "solve")


class LimitedDevice(TorchDispatchMode):
    """Refuses as torch's MPS backend does."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(f"linalg_{name}" in func.name() for name in FACTORISATIONS):
            raise NotImplementedError(f"{func} is not implemented for this device")
        result = func(*args, **(kwargs or {}))
        for value in tree_leaves((args, kwargs, result)):
            if getattr(value, "dtype", value) is torch.float64:
                raise TypeError(f"{func}: this device has no float64")
        return result


def on_both(run):
    """What `run` gives on a limited device, and on a full one."""
    results = []
    for device in (LimitedDevice(), contextlib.nullcontext()):
        torch.manual_seed(0)
        with device:
            results.append(run())
    return results


@pytest.mark.parametrize(
    "refused", [torch.Tensor.double, torch.linalg.eigh, torch.linalg.qr, torch.linalg.svd, torch.linalg.cholesky_ex]
)
def test_the_stand_in_refuses(refused):
    with LimitedDevice(), pytest.raises((TypeError, NotImplementedError), match="this device"):
        refused(torch.eye(3))


@each_optimizer
def test_every_optimizer_trains_and_resumes(build):
    def run():
        optimizer = build(backend="reference")
        moved = train(optimizer, 2)
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
        return moved + train(optimizer, range(2, 5))

    assert relative_error(*on_both(run)) < 5e-3


@pytest.mark.parametrize("refresh", ["auto", "svd"])
def test_a_large_refresh_finds_the_same_subspace(refresh):
    def run():
        group = {"params": parameters((200, 160)), "rank": 8, "refresh": refresh, "residual": True}
        return train(altopt.GaLoreAdamW([group], backend="reference"), 2)

    assert relative_error(*on_both(run)) < 5e-3


@pytest.mark.parametrize("damping", [1e-6, 0.0])
def test_a_badly_conditioned_adapter_keeps_its_digits(damping):
    def run():
        a, b = parameters((4, 50), (60, 4), size=1.0)
        b.data = b.data[:, :1] + (1e-3 * b.data if damping else 0 * b.data)
        return train(altopt.ScaledSGD([a, b], lr=1e-6, optimizer_reg=damping, backend="reference"), 1)

    assert relative_error(*on_both(run)) < 1e-5


@pytest.mark.parametrize("size", [1.0, 1e-25])
def test_vcas_samples_the_same_rows(size):
    def run():
        model = Stack()
        altopt.vcas.apply(model, backend="reference", seed=0).set_ratios(act=0.5, weight=0.5)
        (size * model(features()).square().mean()).backward()
        return [param.grad / size for param in model.parameters()]

    assert relative_error(*on_both(run)) < 1e-5


def test_vcas_adapts():
    def run():
        model = Stack()
        arguments = altopt.vcas.VcasSampleArguments(param_sample_ratio=1.0)
        scheme = altopt.vcas.apply(model, arguments, backend="reference", seed=0)
        scheme.adapt(lambda x: model(x).square().mean(), [features(), features()])
        return scheme.s, scheme.act_ratio_sched, scheme.w_ratio_list

    limited, full = on_both(run)
    assert limited == full
    assert full[0] < 1


@pytest.mark.parametrize("kind", METHODS)
def test_local_learning_trains(kind):
    def run():
        method = make(kind, nano(), backend="reference")
        for seed in range(2):
            method.step(counting(seed))
        return list(weights(method.model).values())

    assert relative_error(*on_both(run)) < 1e-5


def test_handles_in_place_of_addresses_do_not_look_like_shared_memory(monkeypatch):
    tensors = [torch.ones(1000), torch.ones(1000)]
    tensors.append(tensors[0][500:])
    monkeypatch.setattr(shared_memory, "FLAT_MEMORY", ())
    monkeypatch.setattr(torch.Tensor, "data_ptr", lambda tensor: 64 * id(tensor) % 1024)
    assert shared_memory.sharing_memory(tensors, (), 3) == {0: 0, 2: 0}
