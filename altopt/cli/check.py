"""`altopt check`: try each backend against the oracle."""

import argparse
import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor

from altopt.cli.errors import UsageError, first_line
from altopt.cli.workloads import CHECKS, Check
from altopt.kernels.backends import Backend, select_backend
from altopt.kernels.native import libraries
from altopt.kernels.native.libraries import BackendUnavailableError
from altopt.kernels.operation import all_operations

_CPU = torch.device("cpu")
_ISA_VARIABLE = "ALTOPT_CPU_ISA"


class _Candidate(NamedTuple):
    backend: str
    device: torch.device
    instruction_set: str | None = None

    @property
    def label(self) -> str:
        return f"{self.backend} ({self.instruction_set})" if self.instruction_set else self.backend


def check(_options: argparse.Namespace) -> int:
    gpu = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None
    print(f"torch {torch.__version__}, {torch.cuda.get_device_name(gpu) if gpu else 'no GPU'}")
    print("Each backend runs small workloads; the figure is its relative distance from plain PyTorch's result.\n")
    candidates = [_Candidate("cpp", _CPU, name) for name in ("avx512", "avx2", "portable")]
    candidates += [_Candidate(name, gpu or _CPU) for name in ("triton", "cuda")]
    wrong, width = [], max(len(each.name) for each in CHECKS)
    for candidate in candidates:
        if reason := _why_unavailable(candidate):
            print(f"{candidate.label}: cannot run here: {reason}")
            continue
        outcomes = [_outcome(each, candidate) for each in CHECKS]
        passed = all(ok for ok, _ in outcomes)
        print(f"{candidate.label}: {'ok' if passed else 'WRONG'}")
        for each, (_, remark) in zip(CHECKS, outcomes, strict=True):
            print(f"  {each.name:{width}}  {remark}", flush=True)
        with _instruction_set(candidate.instruction_set):
            for name, operations in _borrowed(select_backend(candidate.backend, candidate.device)).items():
                print(f"  takes {', '.join(operations)} from the {name} backend")
        if not passed:
            wrong.append(candidate.label)
    print("reference: plain PyTorch, which runs anywhere\n")
    for device in (_CPU, gpu) if gpu else (_CPU,):
        print(f'backend="auto" on {device} is {_automatic_choice(device).label}.')
    if wrong:
        print(f"Do not train with {', '.join(wrong)}: choose another with backend= or {_ISA_VARIABLE}.")
    return 1 if wrong else 0


def _borrowed(backend: Backend) -> dict[str, list[str]]:
    """The operations that `backend` lacks, by the backend that runs them for it."""
    lenders: dict[str, list[str]] = {}
    for operation in all_operations():
        lender, _ = backend.implementation(operation.family, operation.name)
        if lender.name != backend.name:
            lenders.setdefault(lender.name, []).append(operation.name)
    return lenders


def _automatic_choice(device: torch.device) -> _Candidate:
    try:
        chosen = select_backend("auto", device)
    except ValueError as error:
        raise UsageError(str(error)) from error
    return _Candidate(chosen.name, device, chosen.library.variant if chosen.library and chosen.name == "cpp" else None)


def _why_unavailable(candidate: _Candidate) -> str | None:
    try:
        if candidate.instruction_set and candidate.instruction_set not in libraries.instruction_sets():
            return "this processor or this build lacks the instructions"
        with _instruction_set(candidate.instruction_set):
            select_backend(candidate.backend, candidate.device)
    except BackendUnavailableError as reason:
        if candidate.backend != "cpp" and candidate.device == _CPU:
            return "torch sees no GPU"
        return str(reason).removeprefix(f"backend {candidate.backend!r} cannot run: ")
    return None


def _outcome(check: Check, candidate: _Candidate) -> tuple[bool, str]:
    expected = _run(check, "reference", candidate.device)
    try:
        with _instruction_set(candidate.instruction_set):
            results = _run(check, candidate.backend, candidate.device)
        if (shapes := [got.shape for got in results]) != [wanted.shape for wanted in expected]:
            raise ValueError(f"the results have the wrong shapes, {shapes}")
    except Exception as error:  # noqa: BLE001  A backend that fails in any way is the finding.
        return False, f"FAILED: {type(error).__name__}: {first_line(error)}"
    pairs = zip(results, expected, strict=True)
    distance = torch.stack([(got - wanted).norm() / wanted.norm().clamp(min=1e-300) for got, wanted in pairs]).max()
    if distance <= check.tolerance:  # A NaN fails this too.
        return True, f"{distance:.0e}"
    return False, f"{distance:.0e}  WRONG: the limit is {check.tolerance:.0e}"


def _run(check: Check, backend: str, device: torch.device) -> list[Tensor]:
    torch.manual_seed(0)
    return [result.detach().to(_CPU, torch.float64) for result in check.run(backend, device)]


@contextlib.contextmanager
def _instruction_set(name: str | None) -> Iterator[None]:
    with mock.patch.dict(os.environ, {_ISA_VARIABLE: name} if name else {}), contextlib.ExitStack() as afterwards:
        select_backend.cache_clear()
        afterwards.callback(select_backend.cache_clear)
        yield
