import os

import pytest
import torch

from benchmarks.side_by_side import SideBySide
from tests.variants import HAS_GPU, HAS_REAL_GPU, activate

# Triton reads this when it is imported.
if not HAS_REAL_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    import tests.emulation.interpreter  # noqa: F401

_REPORTS = pytest.StashKey[dict[str, list[str]]]()


def pytest_addoption(parser):
    parser.addoption("--toy", action="store_true", help="a dry run: toy sizes and one round, so no figure counts")
    parser.addoption("--chats", metavar="FILE", help="a JSONL file of chats, such as Advising's")
    parser.addoption("--sentences", metavar="FILE", help="a file of SST-2, with a label and a sentence on each line")


@pytest.fixture
def toy(request):
    return request.config.getoption("--toy")


@pytest.fixture
def device(request, toy):
    """The GPU for benchmarks marked `gpu`, which in a dry run may be the fake one or the CPU. For others, the CPU."""
    is_for_gpu = request.node.get_closest_marker("gpu")
    if is_for_gpu and not (HAS_REAL_GPU or toy):
        pytest.skip("no real GPU; --toy does a dry run")
    return torch.device("cuda:0" if is_for_gpu and HAS_GPU else "cpu")


@pytest.fixture(params=["triton", "cuda"])
def backend(request, monkeypatch, device):
    """The name of each GPU backend. A dry run has Triton's interpreter and the emulated CUDA kernels."""
    for variant in activate(request.param, monkeypatch):
        yield variant.name


@pytest.fixture(autouse=True)
def threads(request):
    """One, unless the benchmark has `pytest.mark.parametrize("threads", [1, 2], indirect=True)`."""
    torch.manual_seed(0)
    torch.set_num_threads(getattr(request, "param", 1))
    return torch.get_num_threads()


@pytest.fixture
def side_by_side(request, benchmark, toy):
    figures = SideBySide(benchmark, toy)
    yield figures
    request.node.user_properties.extend(figures.properties().items())
    request.config.stash.setdefault(_REPORTS, {})[request.node.nodeid] = figures.report()


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    reports = {name: lines for name, lines in config.stash.get(_REPORTS, {}).items() if lines}
    if reports:
        terminalreporter.section("side by side (medians)")
    for name, lines in reports.items():
        terminalreporter.write_line(name, bold=True)
        for line in lines:
            terminalreporter.write_line(f"  {line}")
