"""Methods that go wrong, in a module that the process of a job can import."""

import os
import signal

import torch

from altopt.cli.method import Snippet, Training


def refuse(model, setup):
    raise ValueError("it has no blocks")


diverge = Snippet("optimizer = torch.optim.SGD(model.parameters(), lr=torch.inf)")


def allocate(size, model, setup):
    """Holds `size` bytes for a moment in each step."""
    optimizer = torch.optim.SGD(model.parameters())
    return Training(lambda batches: torch.ones(size, dtype=torch.uint8, device=batches[0].ids.device), [optimizer])


def get_killed(model, setup):
    os.kill(os.getpid(), signal.SIGKILL)


def crash(model, setup):
    raise RuntimeError("a fault of its own")
