"""The process behind `triton_launches`: replaces a file of launches by their compiled kernels, or their TTGIR."""

import importlib
import pickle
import sys
from pathlib import Path
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.jit import MockTensor

from tests.gpu_compile.resources import read_kernels


class AbsentGpu:
    """Enough of a driver for Triton to specialise and compile a launch exactly as it would on that GPU."""

    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)


def name_of(launch):
    _, kernel, _, keywords = launch
    return f"{kernel}({', '.join(f'{name}={value}' for name, value in keywords.items())})"


def warm_up(module, name, args, kwargs):
    keywords = {key: MockTensor.wrap_dtype(value) for key, value in kwargs.items()}
    return getattr(importlib.import_module(module), name).warmup(*args, grid=(1,), **keywords)


def to_kernel(launch, cubin):
    compiled = warm_up(*launch)
    cubin.write_bytes(compiled.asm["cubin"])
    (kernel,) = read_kernels(triton.knobs.nvidia.cuobjdump.path, cubin)
    return kernel._replace(name=name_of(launch), shared_bytes=compiled.metadata.shared)


class ReachedTtgirError(Exception):
    """Ends a compilation before its slow stages."""


def to_ttgir(launch):
    def stop(backend, module, *_):
        raise ReachedTtgirError(str(module))

    with mock.patch.object(CUDABackend, "make_llir", stop):
        try:
            return warm_up(*launch).asm["ttgir"]  # Only a kernel from Triton's cache gets this far.
        except ReachedTtgirError as reached:
            return str(reached)


def main(stage, exchange):
    results, cubin = [], exchange.with_suffix(".cubin")
    for architecture, launches in pickle.loads(exchange.read_bytes()).items():
        triton.runtime.driver.set_active(AbsentGpu(architecture))
        results += [to_ttgir(launch) if stage == "ttgir" else to_kernel(launch, cubin) for launch in launches]
    exchange.write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
