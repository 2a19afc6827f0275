"""The softmax kernel compiles for real GPUs, at the size of Gemma's vocabulary and with its cap."""

import pytest
import torch

from altopt.kernels.backends import Backend
from altopt.kernels.softmax.spec import Curve, SoftmaxJob, softmax_gradient

pytest.importorskip("triton")
from tests.gpu_compile.triton_launches import compile_launches


def test_a_chunk_of_logits():
    products, targets = torch.empty(64, 256_000, dtype=torch.bfloat16), torch.zeros(64, dtype=torch.int64)
    job = SoftmaxJob(products, targets, torch.empty(64, 7), Curve(30.0, 1 / 30))
    for kernel in compile_launches(lambda: softmax_gradient(Backend("triton"), job)):
        assert "LDG.E.128" in kernel.sass, kernel
        assert "STG.E.128" in kernel.sass, kernel
