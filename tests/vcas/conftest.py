import pytest

from altopt.models import rows
from altopt.vcas import block, payoff

FREE = payoff._Costs(layer=1, block=1, value=0.01)


@pytest.fixture(autouse=True)
def _small_blocks_count_as_large(request, monkeypatch):
    """The tests' models are tiny, yet must reach the code for real ones. `either_way` runs a test both ways."""
    monkeypatch.setattr(rows, "_SMALLEST_TO_PACK", 0)
    if "either_way" not in request.fixturenames or request.getfixturevalue("either_way") == "compact":
        monkeypatch.setattr(block, "_SMALLEST_COMPACT", 0)


@pytest.fixture
def _sampling_is_free(monkeypatch):
    monkeypatch.setattr(payoff, "_CPU", FREE)
    monkeypatch.setattr(payoff, "_GPU", FREE)


@pytest.fixture(params=["compact", "zeros"])
def either_way(request):
    return request.param
