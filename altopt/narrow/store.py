"""One narrow weight. The layers use `keep · codes + B·Qᵀ`, and the true weight is `keep · master + (B − keep·C)·Qᵀ`.

`B` starts as `C`, the projection of what rounding has taken from the master. So the layers see the true weight within
the subspace, which is where the loss is most sensitive, and steps are not spent on making up for the codes. Such steps
would spoil the float weight that is saved.
"""

import copy
import math
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from altopt import _compat
from altopt.kernels import grouped
from altopt.kernels.backends import Backend, backend_on
from altopt.kernels.narrow.spec import Codes, decode, encode
from altopt.kernels.precision import full_precision
from altopt.kernels.random import Seed
from altopt.kernels.sgd.spec import SgdJob, sgd_update
from altopt.kernels.update import Move
from altopt.narrow.masters import Home, InFile, InMemory, Master
from altopt.narrow.matrix import Matrix

_MERGED_ON_A_CPU, _MERGED_ON_A_GPU = 1 << 20, 1 << 22
Slab = tuple[slice, Tensor]
"""Some rows, counted through all of a stack's matrices, and their values on the device."""


def merged_at_once(device: torch.device) -> int:
    """The values in a slab. On a CPU a larger one would only raise the peak; on a GPU each costs a wait."""
    return _MERGED_ON_A_CPU if device.type == "cpu" else _MERGED_ON_A_GPU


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
        self._basis_version: int | None = None
        self._is_left = False
        self._kept: dict[str, tuple[Master, torch.Size]] = {}
        """`C`, and a copy of `Q` that no edit of the optimizer's state can reach. They rest beside the master."""
        self.corrects_rounding = True
        """Without this `C` is zero, so that the layers' output changes only as far as the weight does."""
        self._rounding = Seed(0, 0), True
        self._lent: Tensor | None = None
        """It has no values, but counts the writes to the copy that was last saved, until the weight changes."""
        self.is_a_parameters, self._lent_version = False, 0

    @property
    def backend(self) -> Backend:
        return backend_on(self.backend_choice, self.device)

    def matrix(self, expert: int = 0) -> Matrix:
        """The weight as the layers see it, with the codes in the master's place."""
        self._check_no_write_is_lost()
        height, width = self.shape[-2:]
        codes = self.codes if len(self.shape) == 2 else self.codes.rows(slice(expert * height, (expert + 1) * height))
        if self._basis is None or not self.has_moved:
            return Matrix(self.backend, codes, width, 1.0, None)
        if _compat.version_of(self._basis) != self._basis_version:
            self._use_basis(self._fetch("Q"))
        return Matrix(self.backend, codes, width, self.keep, self._factors(self.update, self._basis, expert))

    def times_own_matrix(self, input: Tensor, transposed: bool, ends: Tensor) -> Tensor:
        """For a stack, each row times its expert's matrix. An expert without rows is not decoded."""
        out = input.new_zeros(len(input), self.shape[1 if transposed else 2])
        for expert, run in grouped.runs_of(ends).items():
            self.matrix(expert).times(input[run], transposed, out=out[run])
        return out

    def make_room(self, shape: tuple[int, ...]) -> None:
        """Give `B` this shape."""
        if self.update.shape != shape:
            if self.has_moved:
                self.rewrite(self.slabs(), self.device)
            self._basis_version = None
            self.update = torch.zeros(shape, dtype=torch.float32, device=self.device)

    def follow(self, basis: Tensor, is_left: bool, idle: Tensor, rounding: tuple[Seed, bool]) -> None:
        """Let the coming step move the weight within `basis`. If that is another than before, the weight is merged.

        `idle` marks the matrices that still wait for their basis, and `rounding` is for the next merge.
        """
        if basis is self._basis and _compat.version_of(basis) == self._basis_version:
            return
        if self._only_wakes_experts(basis, is_left):
            self._kept = self._kept | {"Q": self._keep(basis)}
            self._use_basis(basis)
            return
        kept, correction = {"Q": self._keep(basis)}, torch.zeros_like(self.update)
        corrections, bases = (each.view(-1, *each.shape[-2:]) for each in (correction, basis))

        def add_correction(rows: slice, slab: Tensor, codes: Codes) -> None:
            expert, top = divmod(rows.start, self.shape[-2])
            decode(self.backend, codes, -1.0, error := torch.empty_like(slab, dtype=torch.float32))
            with full_precision(self.device):
                if is_left:
                    corrections[expert].addmm_(error.add_(slab).t(), bases[expert, top : top + len(slab)])
                else:
                    torch.mm(error.add_(slab), bases[expert], out=corrections[expert, top : top + len(slab)])

        stays = not self.has_moved and (self.is_in_a_file or not self.home.uses_a_file(self.device))
        master, codes = self._coded(self.slabs(), self.device, self.master if stays else None, add_correction)
        corrections.mul_(self.corrects_rounding * (1 - idle.view(-1, 1, 1)))
        kept["C"] = self._keep(correction)
        self._start_from(master, codes)
        self.update.copy_(correction)
        self._kept, self._is_left, self._rounding = kept, is_left, rounding
        self._use_basis(basis)

    def note_step(self, keep: float) -> None:
        self.keep, self.has_moved, self._lent = self.keep * keep, True, None

    def load(self, values: Tensor, *, may_keep: bool = False) -> None:
        """Replace the weight. With `may_keep`, `values` can become the master, which is only ever read."""
        source = InMemory(values.detach().reshape(-1, self.shape[-1]))
        keeps = may_keep and values.is_cpu and values.dtype is self.dtype and not self.home.uses_a_file(None)
        slabs = ((rows, self._finite(source.read(rows, self.device).to(self.dtype))) for rows in self._runs_of_rows())
        self.rewrite(slabs, None if self._basis is None else self.device, source if keeps else None)

    def rewrite(self, slabs: Iterable[Slab], trains_on: torch.device | None, master: Master | None = None) -> None:
        """Make `slabs` the master, unless that is given, and round the codes afresh."""
        self._start_from(*self._coded(slabs, trains_on, master, lambda *_: None))

    def slabs(self) -> Iterator[Slab]:
        """The true values. Until the next step they are the same each time, and the same as a merge's."""
        self._check_no_write_is_lost()
        (seed, stochastic), (height, width), pending = self._rounding, self.shape[-2:], None
        if self.has_moved:
            pending = self._fetch("C").mul_(-self.keep).add_(self.update), self._fetch("Q")
        for rows in self._runs_of_rows():
            slab = self.master.read(rows, self.device).to(self.dtype)
            expert, top = divmod(rows.start, height)
            if pending:
                down, across = self._factors(*pending, expert)
                with full_precision(self.device):
                    change = torch.mm(down[top : top + len(slab)], across.t()).add_(slab, alpha=self.keep - 1)
                job = SgdJob(change, slab, seed.skipping(rows.start * width), Move(-1.0, 1.0, stochastic))
                sgd_update(self.backend, [job])
                del change, job
            yield rows, slab

    def values_on(self, device: torch.device) -> Tensor:
        """The true values in ordinary memory."""
        return self._written_to(InMemory(torch.empty(self._flat_shape, dtype=self.dtype, device=device)))

    def values_to_save(self) -> Tensor:
        """The true values on the host, in as little of its memory as can be."""
        values = self._written_to(self.home.new_copy(self._flat_shape, self.dtype))
        self._lent = values.detach()
        self._lent.data = values.new_empty(0)
        self._lent_version = _compat.version_of(self._lent)
        return values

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
        twin.dtype, twin.device, twin.is_a_parameters, twin._lent = dtype, twin.update.device, False, None
        if self._basis is not None and twin.device != self.device:
            twin._use_basis(twin._fetch("Q"))
        return twin

    def give_way_to(self, values: Tensor) -> None:
        """Let go of the master, now that the model has these values. An optimizer may keep this store alive."""
        self._start_from(InMemory(values.view(self._flat_shape)), self.codes)
        self.home, self._kept, self._basis = Home(None, 0), {}, None

    @property
    def _flat_shape(self) -> tuple[int, int]:
        return self.shape[:-1].numel(), self.shape[-1]

    def _only_wakes_experts(self, basis: Tensor, is_left: bool) -> bool:
        """Whether it is a stack whose new bases are all those of experts that have been idle since the last merge."""
        if not (self.has_moved and len(self.shape) == 3 and is_left == self._is_left):
            return False
        changed = (self._fetch("Q") != basis).any((1, 2))
        return not (self.update[changed].any() or self._fetch("C")[changed].any())

    def _written_to(self, target: Master) -> Tensor:
        for rows, slab in self.slabs():
            target.write(rows, slab)
            del slab
        return target.tensor.view(self.shape).detach()

    def _runs_of_rows(self) -> Iterator[slice]:
        """None spans two of a stack's matrices."""
        *stack, height, width = self.shape
        count = max(1, merged_at_once(self.device) // width)
        for first in range(0, math.prod(stack) * height, height):
            yield from (slice(first + top, first + min(top + count, height)) for top in range(0, height, count))

    def _factors(self, update: Tensor, basis: Tensor, expert: int) -> tuple[Tensor, Tensor]:
        update, basis = (update, basis) if len(self.shape) == 2 else (update[expert], basis[expert])
        return (basis, update) if self._is_left else (update, basis)

    def _coded(
        self, slabs: Iterable[Slab], trains_on: torch.device | None, master: Master | None, visit: Callable[..., None]
    ) -> tuple[Master, Codes]:
        """`visit` is shown each slab's rows, values and codes."""
        with torch.inference_mode(False), torch.no_grad():
            new = master or self.home.new_master(self._flat_shape, self.dtype, trains_on)
            codes = Codes.empty(*self._flat_shape, self.bits, self.dtype, self.device)
            for rows, slab in slabs:
                encode(self.backend, slab, codes.rows(rows))
                visit(rows, slab, codes.rows(rows))
                if new is not master:
                    new.write(rows, slab)
                del slab  # The next one needs the room.
        return new, codes

    def _start_from(self, master: Master, codes: Codes) -> None:
        """`B` means nothing from now on, until `follow` has set it."""
        self.master, self.codes, self.keep, self.has_moved, self._basis_version = master, codes, 1.0, False, None
        self._lent = None

    def _check_no_write_is_lost(self) -> None:
        if self._lent is not None and _compat.version_of(self._lent) != self._lent_version:
            self._lent = None
            raise RuntimeError(
                f"a state_dict's {self.name} was written to, but that is only a copy of a narrow weight; "
                "pass the dict to load_state_dict, or write to the parameter itself"
            )

    def _keep(self, thin: Tensor) -> tuple[Master, torch.Size]:
        kept = self.home.new_master((rows := thin.flatten(0, -2)).shape, torch.float32, self.device)
        kept.write(slice(0, len(rows)), rows)
        return kept, thin.shape

    def _fetch(self, name: str) -> Tensor:
        kept, shape = self._kept[name]
        return kept.read(slice(0, shape[:-1].numel()), self.device).view(shape)

    def _use_basis(self, basis: Tensor) -> None:
        self._basis, self._basis_version = basis, _compat.version_of(basis)

    def _finite(self, slab: Tensor) -> Tensor:
        if not torch.stack(slab.aminmax()).isfinite().all():
            raise ValueError(f"{self.name} has values that are not finite, which no codes can stand for")
        return slab
