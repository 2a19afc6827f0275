"""Muon, through the optimizer itself."""

from functools import partial

import torch
from torch import Tensor

import altopt
from altopt.cli.plugins import Check, after_three_steps


def _updates(bits: int, backend: str, device: torch.device, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    weights = [torch.nn.Parameter(torch.zeros(shape, dtype=dtype, device=device)) for shape in ((150, 70), (70, 90))]
    optimizer = altopt.Muon(weights, lr=0.1, state_bits=bits, backend=backend)
    return after_three_steps(optimizer, weights)


CHECKS = [
    Check("Muon", partial(_updates, 32)),
    Check("Muon, 4-bit", partial(_updates, 4), 5e-3),
    Check("Muon, 8-bit, bf16", partial(_updates, 8, dtype=torch.bfloat16), 3e-2),
]
