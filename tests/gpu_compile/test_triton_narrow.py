"""The kernels of narrow weights compile for real GPUs, with wide accesses to the values."""

import pytest
import torch

from altopt.kernels.backends import Backend
from altopt.kernels.narrow.spec import BITS, Codes, decode, encode

pytest.importorskip("triton")
from tests.gpu_compile.triton_launches import compile_launches


@pytest.mark.parametrize("bits", BITS)
def test_a_slab_of_a_large_layer(bits):
    values = torch.empty(1024, 4096, dtype=torch.bfloat16)
    codes = Codes.empty(*values.shape, bits, values.dtype, values.device)
    for kernel in compile_launches(lambda: encode(Backend("triton"), values, codes)):
        assert "LDG.E.128" in kernel.sass, kernel
    for kernel in compile_launches(lambda: decode(Backend("triton"), codes, 1.0, values)):
        assert "STG.E.128" in kernel.sass, kernel
