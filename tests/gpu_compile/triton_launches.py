"""Compile, for real GPUs, the Triton kernels that some code launches.

    kernels = compile_launches(lambda: adam_update(Backend("triton"), jobs))

The launches are recorded and not run, so their tensors may be large, empty and on the CPU.
"""

import pickle
import subprocess
import sys
import tempfile
from os import environ
from pathlib import Path
from unittest import mock

import torch
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from altopt.kernels.projection import triton_operands
from tests.gpu_compile.resources import TRITON_ARCHITECTURES


def record_launches(run):
    """`(module, kernel, args, kwargs)` for each launch that `run()` makes; a tensor is reduced to its dtype."""
    launches = []

    def describe(value):
        return value.dtype if isinstance(value, torch.Tensor) else value

    def record(kernel, *args, grid, warmup, **kwargs):
        keywords = {name: describe(value) for name, value in kwargs.items()}
        launches.append((kernel.fn.__module__, kernel.fn.__name__, [describe(value) for value in args], keywords))

    with mock.patch.object(InterpretedFunction, "run", record), mock.patch.object(JITFunction, "run", record):
        run()
    return launches


def distinct_launches(run, architecture):
    with mock.patch.object(triton_operands, "_generation", return_value=architecture // 10):
        launches = list({repr(launch): launch for launch in record_launches(run)}.values())
    assert launches, "no Triton kernel was launched"
    return launches


def compile_launches(run, registers=255):
    """A checked `resources.Kernel` for each architecture and distinct launch. Each costs seconds, so choose few."""
    kernels = _compile("cubin", {each: distinct_launches(run, each) for each in TRITON_ARCHITECTURES})
    for kernel in kernels:
        kernel.check(registers)
    return kernels


def hopper_ttgir(launches):
    """Each launch as Triton's GPU dialect for sm_90, which shows how loops are pipelined. Far cheaper than a cubin."""
    return _compile("ttgir", {90: launches})


def _compile(stage, launches):
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder, "exchange.pickle")
        exchange.write_bytes(pickle.dumps(launches))
        # Another process, because the interpreter is chosen when Triton is imported.
        done = subprocess.run(
            [sys.executable, "-m", "tests.gpu_compile.triton_compiler", stage, exchange],
            cwd=Path(__file__).parents[2],
            env={**environ, "TRITON_INTERPRET": "0"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr[-6000:]
        return pickle.loads(exchange.read_bytes())
