"""Narrow weights without values, for `plan` to trace, and the memory that they need away from the device."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from altopt.kernels import grouped
from altopt.kernels.narrow.spec import Codes
from altopt.low_rank.geometry import projected_geometry
from altopt.narrow import matrix, model
from altopt.narrow.masters import Home, disk_bytes
from altopt.narrow.store import Store, merged_at_once
from altopt.narrow.tensor import NarrowWeight


class _Traced(Store):
    factors: tuple[Tensor, Tensor] | None = None

    def __init__(self, name: str, like: Tensor, bits: int, home: Home, backend: str) -> None:
        super().__init__(name, like, bits, home, backend)
        self.codes = Codes.empty(like.shape[:-1].numel(), like.shape[-1], bits, like.dtype, like.device)

    def matrix(self, expert: int = 0) -> matrix.Matrix:
        return super().matrix(expert)._replace(update=self.factors)

    @property
    def is_in_a_file(self) -> bool:
        return self.home.uses_a_file(self.device)


def _nothing(*_: Any) -> None:
    """Unlike a mock, this keeps no argument alive."""


@contextlib.contextmanager
def without_values() -> Iterator[None]:
    slabs = matrix.Matrix.slabs
    with (
        # Each slab needs what the first does, and a large matrix has many.
        mock.patch.object(matrix.Matrix, "slabs", lambda *given: itertools.islice(slabs(*given), 1)),
        mock.patch.object(model, "stored", _Traced),
        mock.patch.object(matrix, "decode", _nothing),
        mock.patch.object(grouped, "runs_of", lambda ends: {0: slice(None)}),  # noqa: PT008  One expert takes all.
        mock.patch.object(Home, "check_room", _nothing),
    ):
        yield


def begin_updates(optimizer: Any) -> None:
    """Give each narrow weight the pending update of a second step."""
    for slot in optimizer.slots():
        if type(slot.param) is NarrowWeight:
            store: Any = slot.param.store
            geometry = projected_geometry(slot)
            store.make_room(geometry.basis_shape(not (left := geometry.sides[0])))
            factors = store.update, geometry.bases_in(optimizer.state[slot.param])[left]
            store.factors = tuple(each[0] if geometry.stack else each for each in factors[:: -1 if left else 1])


def tensors_of(param: Tensor) -> list[Tensor]:
    """What the device holds for a parameter."""
    return [*param.store.codes, param.store.update] if type(param) is NarrowWeight else [param]


def slab_bytes(weight: Tensor, size: int) -> int:
    """What a product with `weight` decodes at once."""
    if type(weight) is not NarrowWeight:
        return 0
    return size * weight.shape[1] * min(len(weight), matrix.slab_height(weight.shape[1], weight.device))


def merge_bytes(weights: list[NarrowWeight]) -> int:
    """A merge holds a weight's new codes, a slab, its change in fp32, and two thin tensors."""

    def of(weight: NarrowWeight) -> int:
        slab = min(weight.shape[-2:].numel(), merged_at_once(weight.device))
        return sum(each.nbytes for each in (*weight.store.codes, *[weight.store.update] * 2)) + slab * (
            4 + weight.element_size()
        )

    return max(map(of, weights), default=0)


def host_and_disk(weights: list[NarrowWeight], device: torch.device) -> tuple[int, int]:
    """Beside a GPU, only a save takes a file. A CPU has the floats in memory only while they are loaded."""
    sizes = [weight.numel() * weight.element_size() for weight in weights]
    return (sum(sizes), disk_bytes(sizes)) if device.type == "cpu" else (sum(sizes) + max(sizes, default=0), sum(sizes))
