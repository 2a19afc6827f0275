"""The preconditioned step of LoRA adapters: Gram matrices, factorisation, solve and update."""

from collections.abc import Sequence

import torch
from torch import Tensor

from altopt.kernels.backends import Backend
from altopt.kernels.jobs.lora import PairJob


def step_pairs(backend: Backend, jobs: Sequence[PairJob]) -> Tensor:
    """Run one or more jobs on one device. Returns two int32 for each: 1 if `A`, or `B`, had entries not finite.

    The preconditioning is in fp64: just after `B` leaves zero its damped Gram matrix has a condition number of 1e5
    to 1e7, at which fp32 leaves few correct digits or none. The CPU kernel takes fp32 where that number is small.
    """
    device = jobs[0].a.weight.device
    for job in jobs:
        job.check(device)
    skipped = torch.zeros(2 * len(jobs), dtype=torch.int32, device=device)
    backend.operation("lora", "step_pairs")(jobs, skipped)
    moved = [factor.weight for job in jobs for factor in (job.a, job.b) if factor and factor.grad is not None]
    torch.autograd.graph.increment_version(moved)
    return skipped
