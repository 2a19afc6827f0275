"""The sampling kernels compile for real GPUs, at the sizes of BERT-large."""

import pytest
import torch

from altopt.kernels.backends import Backend
from altopt.kernels.sampling import spec as sampling
from altopt.kernels.sampling.spec import Rows

pytest.importorskip("triton")
from tests.gpu_compile.triton_launches import compile_launches


def test_a_sampled_backward_pass():
    backend = Backend("triton")
    grad, inputs = (torch.empty(8192, width, dtype=torch.bfloat16) for width in (4096, 1024))

    def run():
        norms = sampling.row_norms(backend, Rows(grad))
        draw = sampling.draw(backend, norms, 4096, 5, factors=norms, survivors=(torch.tensor(3), 4))
        sampling.draw(backend, norms, 0.5, 5, factors=norms, budget=0.025)
        sampling.gathered_product(backend, Rows(grad, draw.chosen), Rows(inputs, draw.chosen), draw.scale)

    kernels = compile_launches(run)
    assert len(kernels) == 2 * 5  # On each architecture: the norms, two draws, and a gather with and without a scale.
    for kernel in kernels:
        if "draw" not in kernel.name:
            assert "LDG.E.128" in kernel.sass, kernel
