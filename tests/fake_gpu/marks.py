"""The options of `pytest.mark.gpu`, which selects a test for the run on a real or the fake GPU.

needs=1, needs=2  It cannot run with fewer GPUs. Without this, a test also runs on the CPU.
real="why"        It needs a real GPU, for this reason.
fake="why"        It needs the fake one.
backend=True      It tests a GPU backend, so `make test` runs it only once. `tests.variants` sets this.
"""

import os

import pytest
import torch

from tests import fake_gpu
from tests.fake_gpu import build


def pytest_runtest_setup(item):
    options = {name: value for mark in item.iter_markers("gpu") for name, value in mark.kwargs.items()}
    gpus, is_fake = torch.cuda.device_count(), fake_gpu.is_active()
    if "real" in options and (is_fake or not gpus):
        pytest.skip(f"needs a real GPU: {options['real']}")
    if "fake" in options and gpus and not is_fake:
        pytest.skip(f"needs the fake GPU: {options['fake']}")
    needs = options.get("needs", int("fake" in options))
    if needs and not gpus:
        _miss_the_fake_gpu()
    if needs > gpus:
        pytest.skip(f"needs {needs} GPUs")


def _miss_the_fake_gpu():
    if not (obstacle := build.obstacle()):
        pytest.skip("needs a GPU: run it with `python -m tests.fake_gpu -m pytest`")
    reason = f"there is no GPU, and the fake one cannot be built: {obstacle}"
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
