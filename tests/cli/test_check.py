import math
import os

import pytest
import torch

from altopt.cli import check, main
from altopt.cli.workloads import CHECKS, Check
from altopt.kernels.backends import select_backend
from altopt.kernels.native import libraries


@pytest.fixture(autouse=True)
def _no_interpreter(monkeypatch):
    if not torch.cuda.is_available():  # The fake GPU has no other Triton.
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    yield
    select_backend.cache_clear()


@pytest.mark.gpu
def test_every_backend_passes_or_says_why_it_cannot_run(capsys):
    assert main(["check"]) == 0
    printed = capsys.readouterr().out
    for name in libraries.instruction_sets():
        assert f"cpp ({name}): ok" in printed
    for name in ("triton", "cuda"):
        assert f"{name}: {'ok' if torch.cuda.is_available() else 'cannot run here: torch sees no GPU'}" in printed
    assert all(each.name in printed for each in CHECKS)


@pytest.mark.parametrize("fault", [lambda x: 1.01 * x, lambda x: x * math.nan, lambda x: x[:1], lambda x: x[9]])
def test_one_wrong_build_fails_the_command(monkeypatch, capsys, fault):
    def run(backend, device):
        library = select_backend(backend, device).library
        result = torch.ones(4)
        return [torch.ones(4), fault(result) if library and library.variant == "portable" else result]

    monkeypatch.setattr(check, "CHECKS", [Check("ones", run)])
    monkeypatch.delenv("ALTOPT_CPU_ISA", raising=False)
    assert main(["check"]) == 1
    printed = capsys.readouterr().out
    assert "cpp (portable): WRONG" in printed
    assert "Do not train with cpp (portable):" in printed
    assert "ALTOPT_CPU_ISA" not in os.environ


def test_a_build_without_a_compiler_says_so(monkeypatch, capsys):
    def missing(name, tool):
        raise libraries.BackendUnavailableError(f"altopt was built without {tool}")

    monkeypatch.setattr(libraries, "_import", missing)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.warns(UserWarning, match="slow path"):
        assert main(["check"]) == 0
    printed = capsys.readouterr().out
    assert "cpp (portable): cannot run here: altopt was built without a C++ compiler" in printed
    assert 'backend="auto" on cpu is reference' in printed


def test_an_instruction_set_that_cannot_run_gets_one_line(monkeypatch, capsys):
    monkeypatch.setenv("ALTOPT_CPU_ISA", "avx9")
    assert main(["check"]) == 2
    assert "ALTOPT_CPU_ISA is 'avx9'" in capsys.readouterr().err
