"""Reading a small tensor on the host, without waiting for what its device is given afterwards."""

from collections.abc import Callable

import torch
from torch import Tensor


def start_download(tensor: Tensor) -> Callable[[], Tensor]:
    """Returns a function that waits for the host's copy alone, and gives it."""
    if tensor.is_cpu:
        return lambda: tensor
    copy, arrived = tensor.to("cpu", non_blocking=True), torch.Event(tensor.device)
    arrived.record(torch.accelerator.current_stream(tensor.device))

    def finish() -> Tensor:
        arrived.synchronize()
        return copy

    return finish
