"""Methods that go wrong, in a module that the process of a job can import."""

import math
import os
import signal

import torch

from altopt.cli.plugins import Training, backpropagation


def refuse(setup):
    raise ValueError("it has no blocks")


def diverge(setup):
    return backpropagation(setup, torch.optim.SGD(setup.model.parameters(), lr=math.inf))


def allocate(size, setup):
    """Holds `size` bytes for a moment in each step."""
    optimizer = torch.optim.SGD(setup.model.parameters())
    return Training(lambda batches: torch.ones(size, dtype=torch.uint8, device=batches[0].device), [optimizer])


def get_killed(setup):
    os.kill(os.getpid(), signal.SIGKILL)


def crash(setup):
    raise RuntimeError("a fault of its own")
