"""A fake GPU: a CPU build of torch gains cuda:0 and cuda:1, which keep CUDA's rules in the host's memory.

    python -m tests.fake_gpu script.py
    python -m tests.fake_gpu -m pytest -m gpu

It refuses a mix of devices, fills fresh memory with NaN, lands a non-blocking copy to the host only when the host
waits, and counts launches, syncs and bytes. `torch.cuda.set_sync_debug_mode` and `torch.cuda.max_memory_allocated`
work. `tests.distributed.ranks.run_gpu_ranks` runs a function on two ranks. docs/backends.md says what it cannot show.

    native/             the devices, their memory and their operators, in C++
    startup/            loads the rest in every Python process that has `environment()`
    torch_cuda.py       `torch.cuda`
    nccl.py             NCCL, played by gloo
    kernels.py          altopt's GPU backends
    triton_launcher.py  Triton's interpreter on the devices' tensors
    marks.py            which tests run where
"""

import contextlib
import dataclasses
import os
import sys
from pathlib import Path

KERNELS = ("cuda", "triton", "cpp")
"""What `backend="auto"` can get: the emulated .cu files, Triton's interpreter or, for a real model, the CPU's."""


def environment(kernels="cuda"):
    """The variables that give the fake GPU to a new Python process, and to its children."""
    folder = Path(__file__).resolve().parent
    paths = [folder / "startup", *filter(None, [os.environ.get("PYTHONPATH")]), folder.parents[1]]
    return {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "FAKE_GPU_KERNELS": kernels,
        "TRITON_INTERPRET": "1",
        "USE_HUB_KERNELS": "NO",  # On a GPU, transformers would download compiled CUDA kernels for a pretrained model.
    }


def is_active():
    """Whether the torch of this process has the fake GPU. Import torch first."""
    return f"{__name__}.torch_cuda" in sys.modules


@dataclasses.dataclass
class Counts:
    launches: int = 0
    """Operators, copies and kernels. A foreach operator counts once."""
    syncs: int = 0
    """The times that the host waited for the device."""


@contextlib.contextmanager
def counting():
    """Yields `Counts` of what the block does on both devices, which are filled in when it ends."""
    import torch

    native, counts = torch.ops.fake_gpu, Counts()
    launches, syncs = native.launches(), native.syncs()
    yield counts
    counts.launches, counts.syncs = native.launches() - launches, native.syncs() - syncs
