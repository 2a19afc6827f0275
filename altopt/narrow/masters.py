"""Where the float weights rest: in the host's memory, or in a file that has no name.

A master is written once, and a merge makes a new one. So copies of a model may share it, it may be the user's own
tensor or a mapping of their file, and a merge that fails leaves the old one whole.
"""

import errno
import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from altopt._warnings import warn


class InMemory:
    """A matrix in a tensor. Slabs cross to and from a GPU through pinned memory."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def read(self, rows: slice, device: torch.device) -> Tensor:
        """The caller may write to the result."""
        if not (slab := self.tensor[rows]).is_cpu:
            return slab.to(device, memory_format=torch.contiguous_format, copy=True)
        return _staging(slab.shape, slab.dtype, device).copy_(slab).to(device, non_blocking=True)

    def write(self, rows: slice, slab: Tensor) -> None:
        self.tensor[rows] = _on_host(slab) if self.tensor.is_cpu else slab


class InFile:
    """A matrix in a part of a file, which is free again once nothing refers to it."""

    def __init__(self, file: "_File", shape: Sequence[int], dtype: torch.dtype) -> None:
        self._file, self._shape, self._dtype = file, shape, dtype
        self._row_bytes = shape[1] * dtype.itemsize
        self._size = shape[0] * self._row_bytes
        self._start = file.take(self._size)
        weakref.finalize(self, file.free[self._size].append, self._start)

    def read(self, rows: slice, device: torch.device) -> Tensor:
        slab = _staging((rows.stop - rows.start, self._shape[1]), self._dtype, device)
        if os.preadv(self._file.descriptor, [_bytes_of(slab)], self._offset_of(rows)) != slab.nbytes:
            raise OSError(errno.EIO, "a file of altopt's float weights ends too soon", str(self._file.folder))
        return slab.to(device, non_blocking=True)

    def write(self, rows: slice, slab: Tensor) -> None:
        data, offset = _bytes_of(_on_host(slab)), self._offset_of(rows)
        with _naming_a_full_disk(self._file.folder, self._size):
            while data:
                count = os.pwrite(self._file.descriptor, data, offset)
                data, offset = data[count:], offset + count

    @property
    def tensor(self) -> Tensor:
        """A private mapping, which takes no memory until it is read. The matrix must have the file to itself."""
        path, count = f"/dev/fd/{self._file.descriptor}", self._size // self._dtype.itemsize
        return torch.from_file(path, shared=False, size=count, dtype=self._dtype, device="cpu")

    def _offset_of(self, rows: slice) -> int:
        return self._start + rows.start * self._row_bytes


Master = InMemory | InFile


class Home:
    """The masters of one model. Without a `folder`, files go in the temporary one."""

    def __init__(self, folder: str | os.PathLike[str] | None, model_bytes: int) -> None:
        self.is_chosen, self._model_bytes = folder is not None, model_bytes
        self.folder = Path(tempfile.gettempdir() if folder is None else folder).expanduser().absolute()
        self._file: _File | None = None

    def uses_a_file(self, trains_on: torch.device | None) -> bool:
        """Masters in memory save nothing unless a GPU trains. None is a device that is not known yet."""
        return self.is_chosen or not (torch.cuda.is_available() if trains_on is None else trains_on.type == "cuda")

    def check_room(self, sizes: Sequence[int]) -> None:
        if (needed := disk_bytes(sizes)) > (free := self._free_bytes()):
            raise _disk_is_full(
                self.folder, f"{needed:,} bytes for the float weights and a save, and {free:,} are free"
            )

    def new_master(self, shape: Sequence[int], dtype: torch.dtype, trains_on: torch.device | None) -> Master:
        if not self.uses_a_file(trains_on):
            return InMemory(torch.empty(*shape, dtype=dtype, device="cpu"))
        self._file = self._file or _File(self.folder)
        return InFile(self._file, shape, dtype)

    def new_copy(self, shape: Sequence[int], dtype: torch.dtype) -> Master:
        """Room for a weight that is to be saved. It is a file, so that a save does not double the host's memory.

        The checkpoint may be bound for the temporary folder's disk, so there it leaves room for that and its state.
        """
        spare = self._free_bytes() - math.prod(shape) * dtype.itemsize
        if not self.is_chosen and spare < 1.25 * self._model_bytes:
            warn(f"{self.folder} is nearly full, so the float weights that are to be saved take memory of their own")
            return InMemory(torch.empty(*shape, dtype=dtype, device="cpu"))
        return InFile(_File(self.folder), shape, dtype)

    def _free_bytes(self) -> int:
        self.folder.mkdir(parents=True, exist_ok=True)  # It looks empty, so a user may have removed it.
        return shutil.disk_usage(self.folder).free


def disk_bytes(sizes: Sequence[int]) -> int:
    """The masters need their bytes, a save needs as many, and a merge needs a spare of each size."""
    return 2 * sum(sizes) + sum(set(sizes))


class _File:
    """It has no name, so no other job can open it, and it is gone however the job ends."""

    def __init__(self, folder: Path) -> None:
        with _naming_a_full_disk(folder, 1):
            file = tempfile.TemporaryFile(buffering=0, prefix="altopt-", dir=folder)  # noqa: SIM115
        weakref.finalize(self, file.close)
        self.folder, self._descriptor, self._process, self._end = folder, file.fileno(), os.getpid(), 0
        self.free: dict[int, list[int]] = {}
        """The starts of the parts that are no longer in use, by their size."""

    @property
    def descriptor(self) -> int:
        if os.getpid() != self._process:
            raise RuntimeError(
                "these narrow weights belong to the process that this one was forked from, which may overwrite their "
                "file; call altopt.quantize or prepare in each process"
            )
        return self._descriptor

    def take(self, size: int) -> int:
        if not self.free.setdefault(size, []):
            self.free[size].append(self._end)
            self._end += size
        return self.free[size].pop()


@contextmanager
def _naming_a_full_disk(folder: Path, size: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise _disk_is_full(folder, f"{size:,} more bytes for the next float weight") from error


def _disk_is_full(folder: Path, need: str) -> OSError:
    return OSError(errno.ENOSPC, f"{folder} is too full: altopt needs {need}. Make room, or set master_folder")


def _staging(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(*shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


def _on_host(slab: Tensor) -> Tensor:
    return slab if slab.is_cpu else _staging(slab.shape, slab.dtype, slab.device).copy_(slab)


def _bytes_of(slab: Tensor) -> memoryview:
    return slab.view(-1).view(torch.uint8).numpy().data
