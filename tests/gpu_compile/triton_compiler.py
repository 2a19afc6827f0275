"""The process behind `triton_launches.compile_launches`: replaces a file of launches by their compiled kernels."""

import importlib
import pickle
import sys
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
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


def compile_launch(module, name, args, kwargs, cubin):
    keywords = {key: MockTensor.wrap_dtype(value) for key, value in kwargs.items()}
    compiled = getattr(importlib.import_module(module), name).warmup(*args, grid=(1,), **keywords)
    cubin.write_bytes(compiled.asm["cubin"])
    (kernel,) = read_kernels(triton.knobs.nvidia.cuobjdump.path, cubin)
    constants = ", ".join(f"{key}={value}" for key, value in kwargs.items())
    return kernel._replace(name=f"{name}({constants})", shared_bytes=compiled.metadata.shared)


def main(exchange):
    kernels = []
    for architecture, launches in pickle.loads(exchange.read_bytes()).items():
        triton.runtime.driver.set_active(AbsentGpu(architecture))
        for launch in launches:
            kernels.append(compile_launch(*launch, exchange.with_suffix(".cubin")))
    exchange.write_bytes(pickle.dumps(kernels))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
