"""The CUDA kernels as the build compiled them: every one, for sm_75, sm_80 and sm_90."""

import importlib.util
import re
import shutil
from pathlib import Path

import pytest
import triton

from tests.gpu_compile.resources import CUDA_ARCHITECTURES, read_kernels

SOURCES = sorted(Path(__file__).parents[2].glob("csrc/cuda/*.cu"))


@pytest.fixture(scope="module")
def kernels():
    if not shutil.which("nvcc"):
        pytest.skip("no nvcc")
    module = importlib.util.find_spec("altopt.kernels.native._cuda")
    assert module, "nvcc is here but the CUDA module is not built: run `make kernels`"
    return read_kernels(shutil.which("cuobjdump") or triton.knobs.nvidia.cuobjdump.path, module.origin)


@pytest.mark.parametrize("architecture", CUDA_ARCHITECTURES)
@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.name)
def test_each_kernel_is_built_within_limits(kernels, source, architecture):
    names = re.findall(r"__global__ void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)\(", source.read_text())
    assert names
    for name in names:
        built = [k for k in kernels if k.architecture == architecture and f"{len(name)}{name}" in k.name]
        assert built, f"{name} is not in the module"
        for kernel in built:
            kernel.check()


def test_adam_moves_sixteen_bytes_at_once(kernels):
    adam = [kernel for kernel in kernels if "11adam_kernel" in kernel.name]
    assert len(adam) == len(CUDA_ARCHITECTURES)
    for kernel in adam:
        assert re.search(r"LDG?\.E\.128", kernel.sass)
        assert re.search(r"STG?\.E\.128", kernel.sass)
