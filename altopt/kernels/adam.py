"""The Adam update on 8-bit or fp32 moments."""

from collections.abc import Sequence

import torch
from torch import Tensor

from altopt.kernels.backends import Backend
from altopt.kernels.jobs.adam import AdamJob


def adam_update(backend: Backend, jobs: Sequence[AdamJob]) -> Tensor:
    """Run one or more jobs on one device. Returns an int32 for each: 1 if it skipped entries that were not finite."""
    device = jobs[0].target.device
    for job in jobs:
        job.check(device)
    skipped = torch.zeros(len(jobs), dtype=torch.int32, device=device)
    backend.operation("adam", "adam_update")(jobs, skipped)
    torch.autograd.graph.increment_version([job.target for job in jobs if job.move])
    return skipped
