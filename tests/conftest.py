import gc
import os
import sys

import pytest
import torch

from tests import fake_gpu

# Triton reads this when it is imported.
if fake_gpu.is_active() or not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    import tests.emulation.interpreter  # noqa: F401

from hypothesis import HealthCheck, settings

from tests.fake_gpu.marks import pytest_runtest_setup  # noqa: F401
from tests.variants import VARIANTS, activate

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _earlier_objects_are_not_searched_again():
    """The Trainer collects garbage several times in a run, which takes most of a second among all that is imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _accelerate_forgets():
    """Accelerate keeps its settings for the whole process."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.fixture(params=VARIANTS)
def variant(request, monkeypatch):
    """Every backend in turn, the oracle included. Narrow it with `tests.variants.on`."""
    yield from activate(request.param, monkeypatch)


def pytest_unconfigure():
    gc.unfreeze()  # Triton's bindings would report what is still frozen as leaked.
