"""altopt's GPU backends on the fake GPU. `FAKE_GPU_KERNELS` is one of `tests.fake_gpu.KERNELS`."""

import functools
import importlib
import os
import threading
import types

import torch

from altopt.kernels import backends
from altopt.kernels.native import libraries

_one_launch_at_a_time = threading.Lock()
"""Each device has a thread of autograd's, and the emulation has only one set of fibers."""


def install():
    kernels = os.environ["FAKE_GPU_KERNELS"]
    libraries.cuda_library = functools.cache(_cpu_kernels if kernels == "cpp" else _emulated_kernels)
    backends.require_driver = lambda: None
    if kernels != "triton":
        backends._COMPILED_FASTEST_FIRST["cuda"] = ("cuda",)


def _emulated_kernels():
    module = importlib.import_module("altopt.kernels.native._cuda_emulated")

    def run(kernel, records, count, table):
        module.run(kernel, records, count, table, 1, 0, 0)

    return _library(run, "emulated")


def _cpu_kernels():
    cpu = libraries.cpu_library()

    def run(kernel, records, count, _table):
        cpu.module.run(kernel, records, count, 0, torch.get_num_threads(), 0, 0)

    return _library(run, cpu.variant)


def _library(run, variant):
    def launch(kernel, records, count, table, _threads, device, _stream):
        assert device == torch.cuda.current_device(), f"{kernel} on cuda:{device} got the stream of another device"
        torch.ops.fake_gpu.count_launch()
        with _one_launch_at_a_time:
            run(kernel, records, count, table)

    return libraries.Library(types.SimpleNamespace(run=launch), "cuda", variant)
