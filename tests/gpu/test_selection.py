"""Which backend each kind of device gets. The devices are mocked."""

import warnings
from unittest import mock

import pytest
import torch

import altopt
from altopt.kernels import backends
from altopt.kernels.backends import select_backend
from altopt.kernels.native import libraries
from altopt.kernels.native.libraries import BackendUnavailableError, Library
from altopt.kernels.projection import cublas

GPU = torch.device("cuda:0")
V100, T4, A100, H100 = (7, 0), (7, 5), (8, 0), (9, 0)


@pytest.fixture
def pretend(monkeypatch):
    """Call it with a capability to have that GPU, a working Triton and, with `nvcc`, the CUDA module."""

    def have(capability, hip=None, nvcc=True):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(backends, "require_driver", lambda: None)
        missing = None if nvcc else BackendUnavailableError("altopt was built without nvcc")
        library = mock.Mock(return_value=Library(mock.Mock(), "cuda", "cuda"), side_effect=missing)
        monkeypatch.setattr(libraries, "cuda_library", library)

    def forget():
        select_backend.cache_clear()
        cublas._input_dtype.cache_clear()

    forget()
    yield have
    forget()


@pytest.mark.parametrize(("capability", "expected"), [(T4, "cuda"), (A100, "triton"), (H100, "triton")], ids=str)
def test_auto_takes_the_fastest_without_a_warning(pretend, capability, expected):
    pretend(capability)
    with warnings.catch_warnings(action="error"):
        assert select_backend("auto", GPU).name == expected
        assert select_backend("cuda", GPU).name == "cuda"


@pytest.mark.parametrize(
    ("gpu", "reasons"),
    [
        ({"capability": V100}, r"triton: .* 8\.0 or later; cuda: .* 7\.5 or later"),
        ({"capability": T4, "nvcc": False}, r"triton: .* 8\.0 or later; cuda: .*without nvcc"),
        ({"capability": (9, 4), "hip": "6.4"}, "triton: it needs an NVIDIA GPU.*cuda: it needs an NVIDIA GPU"),
    ],
    ids=["V100", "T4 without nvcc", "ROCm"],
)
def test_other_gpus_get_the_reference_and_the_reasons(pretend, gpu, reasons):
    pretend(**gpu)
    with pytest.warns(altopt.AltoptWarning, match=reasons):
        assert select_backend("auto", GPU).name == "reference"
    for name in ("triton", "cuda"):
        with pytest.raises(BackendUnavailableError, match=f"'{name}' cannot run"):
            select_backend(name, GPU)


@pytest.mark.usefixtures("pretend")
@pytest.mark.parametrize("kind", ["xpu", "mps"])
def test_other_kinds_of_device_get_the_reference(kind):
    with pytest.warns(altopt.AltoptWarning, match=f"no kernels for {kind} devices"):
        assert select_backend("auto", torch.device(kind)).name == "reference"


@pytest.mark.parametrize(("capability", "expected"), [(T4, torch.float32), (A100, torch.bfloat16)], ids=str)
def test_products_beside_bf16_take_a_type_that_the_card_has(pretend, capability, expected):
    pretend(capability)
    assert cublas._input_dtype(torch.bfloat16, GPU) is expected
