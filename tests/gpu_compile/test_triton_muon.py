"""Muon's Triton kernel, compiled for real GPUs."""

import re

import torch

from altopt.kernels.backends import Backend
from altopt.kernels.momentum.spec import momentum_update
from tests.gpu_compile.triton_launches import compile_launches
from tests.kernels.arena import CPU, Arena
from tests.kernels.cases import momentum_job


def test_each_width_fits_and_uses_wide_accesses():
    jobs = [momentum_job(Arena(CPU), 256, bits, torch.bfloat16, torch.bfloat16) for bits in (32, 8, 4)]
    for kernel in compile_launches(lambda: momentum_update(Backend("triton"), jobs), registers=128):
        assert "STG.E.128" in kernel.sass, kernel
        assert not re.search(r"(LDG|STG)\.E\.[US](8|16)|\b(ATOMG?|REDG?)\.", kernel.sass), kernel
