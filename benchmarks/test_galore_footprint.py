"""What altopt costs besides its steps' time: memory within a step, and the import."""

import ctypes
import os
import platform
import re
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from benchmarks import galore_workloads as work

_TIMED_IMPORTS = """
from time import perf_counter
start = perf_counter()
import torch
middle = perf_counter()
import altopt
altopt.GaLoreAdamW8bit  # The package resolves its names on first use, so that counts too.
print((perf_counter() - middle) / (middle - start))
"""


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1])


def extra_bytes(step):
    """How far `step` raises the process's resident memory, whoever allocates it."""

    def measure():
        ctypes.CDLL(None).malloc_trim(0)  # Else memory that earlier steps freed would be reused unseen.
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = resident_bytes("VmRSS")
        step()
        return resident_bytes("VmHWM") - before

    # In a new thread, where the C++ kernels have yet to allocate the scratch that they keep.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(measure).result()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it reads Linux's and glibc's counters")
def test_bar_memory_of_a_steady_step(side_by_side, toy):
    params = work.weights([(512, 512) if toy else (4096, 4096)])
    steps = {
        "altopt": work.altopt_galore(params, 128),
        "with the residual": work.altopt_galore(work.copies(params), 128, residual=True),
        "galore-torch": work.galore_torch(params, 128),
    }
    side_by_side.time(steps, seconds=0.3)
    shares = {name: extra_bytes(step) / params[0].nbytes for name, step in steps.items()}
    side_by_side.figure("extra memory / weight: galore-torch", shares.pop("galore-torch"))
    for name, share in shares.items():
        side_by_side.bar(f"extra memory / weight: {name}", share, at_most=0.25)


def test_bar_import(side_by_side):
    # An installed package has its bytecode, as torch has here. In a checkout, the first start writes it.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    shares = []

    def start_python():
        command = [sys.executable, "-c", _TIMED_IMPORTS]
        shares.append(float(subprocess.check_output(command, cwd=Path(__file__).parents[1], env=environment)))

    side_by_side.time({"python, torch and altopt": start_python})
    side_by_side.bar("import altopt / import torch", statistics.median(shares[1:]), at_most=0.05)
