"""One narrow weight, `W = keep · master + B·Qᵀ`. Its device has only the master's codes, `B` and `Q`."""

import copy
import math
from collections.abc import Iterable, Iterator
from typing import NoReturn

import torch
from torch import Tensor

from altopt import _compat
from altopt.kernels import grouped
from altopt.kernels.backends import Backend, backend_on
from altopt.kernels.narrow.spec import Codes, encode
from altopt.kernels.precision import full_precision
from altopt.kernels.random import Seed
from altopt.kernels.sgd.spec import SgdJob, sgd_update
from altopt.kernels.update import Move
from altopt.narrow.masters import Home, InFile, InMemory, Master
from altopt.narrow.matrix import Matrix

MERGED_AT_ONCE = 1 << 22
Slab = tuple[slice, Tensor]
"""Some rows, counted through all of a stack's matrices, and their values on the device."""


class Store:
    """Every change of the master makes a new one, and takes effect only once that is whole."""

    codes: Codes
    master: Master

    def __init__(self, name: str, like: Tensor, bits: int, home: Home, backend: str) -> None:
        """It has no values until `load`."""
        self.name, self.bits, self.home, self.backend_choice = name, bits, home, backend
        self.shape, self.dtype, self.device = like.shape, like.dtype, like.device
        self.keep, self.has_moved = 1.0, False
        """What decay has left of the master, in fp64; and whether the weight has been stepped since its last merge."""
        self.update = torch.empty(0, dtype=torch.float32, device=like.device)
        """`B`, which the optimizer steps in the weight's place."""
        self._basis: Tensor | None = None
        """`Q`. It is the optimizer's own tensor, for as long as that keeps its version."""
        self._basis_version, self._is_left = 0, False
        self._kept_basis: Master | None = None
        """A copy of `Q` beside the master, which no edit of the optimizer's state can reach."""
        self._rounding = Seed(0, 0), True
        self.is_a_parameters = False

    @property
    def backend(self) -> Backend:
        return backend_on(self.backend_choice, self.device)

    def matrix(self, expert: int = 0) -> Matrix:
        """The weight as the layers see it, with the codes in the master's place."""
        height, width = self.shape[-2:]
        codes = self.codes if len(self.shape) == 2 else self.codes.rows(slice(expert * height, (expert + 1) * height))
        if self._basis is not None and self.has_moved and _compat.version_of(self._basis) != self._basis_version:
            self._use_basis(self._exact_basis())
        return Matrix(self.backend, codes, width, self.keep, self._factors(self._basis, expert))

    def times_own_matrix(self, input: Tensor, transposed: bool, ends: Tensor) -> Tensor:
        """For a stack, each row times its expert's matrix. An expert without rows is not decoded."""
        out = input.new_zeros(len(input), self.shape[1 if transposed else 2])
        for expert, run in grouped.runs_of(ends).items():
            self.matrix(expert).times(input[run], transposed, out=out[run])
        return out

    def make_room(self, shape: tuple[int, ...]) -> None:
        """Give `B` this shape."""
        if self.update.shape != shape:
            self._merge()
            self.update = torch.zeros(shape, dtype=torch.float32, device=self.device)

    def follow(self, basis: Tensor, is_left: bool, seed: Seed, stochastic: bool) -> None:
        """Let the coming step move the weight within `basis`. If that is another than before, the weight is merged."""
        if basis is self._basis and _compat.version_of(basis) == self._basis_version:
            return
        if not self._keeps_its_update_under(basis, is_left):
            self._merge()
        if isinstance(self.master, InMemory) and self.home.uses_a_file(self.device):
            self.rewrite(self.slabs(), self.device)
        kept = self.home.new_master((basis.shape[:-1].numel(), basis.shape[-1]), torch.float32, self.device)
        kept.write(slice(0, basis.shape[:-1].numel()), basis.flatten(0, -2))
        self._kept_basis, self._is_left, self._rounding = kept, is_left, (seed, stochastic)
        self._use_basis(basis)

    def note_step(self, keep: float) -> None:
        self.keep, self.has_moved = self.keep * keep, True

    def load(self, values: Tensor, *, may_keep: bool = False) -> None:
        """Replace the weight. With `may_keep`, `values` can become the master, which is only ever read."""
        source = InMemory(values.detach().reshape(-1, self.shape[-1]))
        keeps = may_keep and values.is_cpu and values.dtype is self.dtype and not self.home.uses_a_file(None)
        slabs = ((rows, self._finite(source.read(rows, self.device).to(self.dtype))) for rows in self._runs_of_rows())
        self.rewrite(slabs, None if self._basis is None else self.device, source if keeps else None)

    def rewrite(self, slabs: Iterable[Slab], trains_on: torch.device | None, master: Master | None = None) -> None:
        """Make `slabs` the master, unless that is given, and round the codes afresh."""
        height, width = self._flat_shape
        with torch.inference_mode(False), torch.no_grad():
            new = master or self.home.new_master((height, width), self.dtype, trains_on)
            codes = Codes.empty(height, width, self.bits, self.dtype, self.device)
            for rows, slab in slabs:
                encode(self.backend, slab, codes.rows(rows))
                if new is not master:
                    new.write(rows, slab)
                del slab  # The next one needs the room.
            self.master, self.codes, self.keep, self.has_moved = new, codes, 1.0, False
            self.update.zero_()

    def slabs(self) -> Iterator[Slab]:
        """The true values. Until the next step they are the same each time, and the same as a merge's."""
        basis, (seed, stochastic) = self._exact_basis() if self.has_moved else None, self._rounding
        height, width = self.shape[-2:]
        for rows in self._runs_of_rows():
            slab = self.master.read(rows, self.device).to(self.dtype)
            expert, top = divmod(rows.start, height)
            if factors := self._factors(basis, expert):
                with full_precision(self.device):
                    change = torch.mm(factors[0][top : top + len(slab)], factors[1].t()).add_(slab, alpha=self.keep - 1)
                job = SgdJob(change, slab, seed.skipping(rows.start * width), Move(-1.0, 1.0, stochastic))
                sgd_update(self.backend, [job])
                del change, job
            yield rows, slab

    def values_on(self, device: torch.device) -> Tensor:
        """The true values in ordinary memory."""
        return self._written_to(InMemory(torch.empty(self._flat_shape, dtype=self.dtype, device=device)))

    def values_to_save(self) -> Tensor:
        """The true values on the host, in as little of its memory as can be."""
        return self._written_to(self.home.new_copy(self._flat_shape, self.dtype, self.master))

    @property
    def is_in_a_file(self) -> bool:
        return isinstance(self.master, InFile)

    def copy(self, dtype: torch.dtype, device: torch.device) -> "Store":
        """Only `B` is ever written in place, so on one device the copy shares all the rest."""
        twin = copy.copy(self)
        with torch.inference_mode(False):
            twin.codes, twin.update = (
                Codes(*(each.to(device) for each in self.codes)),
                self.update.to(device, copy=True),
            )
        twin.dtype, twin.device, twin.is_a_parameters = dtype, twin.update.device, False
        if self._basis is not None and twin.device != self.device:
            twin._use_basis(twin._exact_basis())
        return twin

    def discard(self) -> None:
        del self.master, self.codes, self.update, self._kept_basis, self._basis

    def __getattr__(self, name: str) -> NoReturn:
        """Only what `discard` has deleted is missing."""
        raise AttributeError(f"this narrow weight has no {name}: altopt.restore has put a float one in its place")

    @property
    def _flat_shape(self) -> tuple[int, int]:
        return self.shape[:-1].numel(), self.shape[-1]

    def _keeps_its_update_under(self, basis: Tensor, is_left: bool) -> bool:
        """Whether it is a stack in which only experts that have not moved get another basis."""
        if not (self.has_moved and len(self.shape) == 3 and is_left == self._is_left):
            return False
        return not self.update[(self._exact_basis() != basis).any((1, 2))].any()

    def _merge(self) -> None:
        if self.has_moved:
            self.rewrite(self.slabs(), self.device)

    def _written_to(self, target: Master) -> Tensor:
        for rows, slab in self.slabs():
            target.write(rows, slab)
            del slab
        return target.tensor.view(self.shape).detach()

    def _runs_of_rows(self) -> Iterator[slice]:
        """None spans two of a stack's matrices."""
        *stack, height, width = self.shape
        count = max(1, MERGED_AT_ONCE // width)
        for first in range(0, math.prod(stack) * height, height):
            yield from (slice(first + top, first + min(top + count, height)) for top in range(0, height, count))

    def _factors(self, basis: Tensor | None, expert: int) -> tuple[Tensor, Tensor] | None:
        if basis is None or not self.has_moved:
            return None
        update, basis = (self.update, basis) if len(self.shape) == 2 else (self.update[expert], basis[expert])
        return (basis, update) if self._is_left else (update, basis)

    def _exact_basis(self) -> Tensor:
        assert self._kept_basis is not None
        assert self._basis is not None
        shape = self._basis.shape
        return self._kept_basis.read(slice(0, shape[:-1].numel()), self.device).view(shape)

    def _use_basis(self, basis: Tensor) -> None:
        self._basis, self._basis_version = basis, _compat.version_of(basis)

    def _finite(self, slab: Tensor) -> Tensor:
        if not torch.stack(slab.aminmax()).isfinite().all():
            raise ValueError(f"{self.name} has values that are not finite, which no codes can stand for")
        return slab
