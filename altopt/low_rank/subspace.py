"""The top singular vectors of a batch of gradient matrices."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from altopt.kernels.backends import Backend
from altopt.kernels.linalg import factorise
from altopt.kernels.precision import widest_float
from altopt.kernels.projection.spec import ProjectJob, project

_EXTRA_COLUMNS = 16
_NOISE_ON_PREVIOUS = 0.3  # The new gradient may have nothing in the previous subspace.
_MOST_ROUNDS = 6
_ALLOWED_SHORTFALL = 0.005  # Of the energy; the promise is 1%, and the estimate of what is missing runs low.
_GRAM_SLAB = 1 << 20
_LARGEST_ON_HOST = 320  # Up to this side, the host solves an eigenproblem sooner than a GPU.


class Tall(Protocol):
    """A batch of matrices, none wider than it is high. They need not exist whole. All results are fp32."""

    @property
    def shape(self) -> tuple[int, int, int]: ...

    def largest(self) -> Tensor:
        """For each, roughly the size of its largest entry."""

    def times(self, columns: Tensor, transposed: bool = False) -> Tensor: ...

    def slabs(self, rows: int) -> Iterator[Tensor]: ...


class Dense(NamedTuple):
    backend: Backend
    matrices: Tensor
    is_wide: bool
    """Whether it stands for the transposes of `matrices`."""

    @property
    def shape(self) -> tuple[int, int, int]:
        count, *sides = self.matrices.shape
        return count, max(sides), min(sides)

    def largest(self) -> Tensor:
        return _largest(self.matrices)

    def times(self, columns: Tensor, transposed: bool = False) -> Tensor:
        product = columns.new_empty(len(columns), self.shape[2 if transposed else 1], columns.shape[2])
        project(self.backend, [ProjectJob(self._tall, transposed, columns.contiguous(), product)])
        return product

    def slabs(self, rows: int) -> Iterator[Tensor]:
        return iter(self._tall.split(rows, dim=1))

    @property
    def _tall(self) -> Tensor:
        return self.matrices.mT if self.is_wide else self.matrices


class Found(NamedTuple):
    by_side: dict[bool, Tensor]
    """A batch of bases for each side. True is the left one."""
    usable: list[bool]
    """False for a matrix that is all zero or not finite. Its bases mean nothing."""


def reading_is_free(device: torch.device) -> bool:
    """Whether the host can read a result at no cost. On a GPU it would wait for all queued work."""
    return device.type == "cpu"


def exact_bases(matrices: Tensor, rank: int) -> Found:
    """Both sides, by the SVD."""
    largest = _largest(matrices)
    scaled = (matrices * _unit_scale(largest)).nan_to_num_(0.0, 0.0, 0.0)
    left, _, right = factorise("svd", scaled, full_matrices=False)
    return Found({True: left[..., :rank], False: right[:, :rank].mT}, _usable(largest))


def fast_bases(tall: Tall, previous: dict[bool, Tensor], seeds: Sequence[int], *, is_transposed: bool) -> Found:
    """On the sides of `previous`, with at least 99% of the exact bases' energy. A first basis follows zeros.

    With `is_transposed`, the sides are those of wide matrices, and `tall` holds their transposes.
    """
    scale, rank = _unit_scale(tall.largest()), next(iter(previous.values())).shape[-1]
    short, long, found = is_transposed, not is_transposed, None
    if _iterates(tall.shape[2], rank):
        start = previous[short] if short in previous else tall.times(previous[long] * scale, transposed=True)
        found = _by_subspace_iteration(tall, scale, start, seeds)
    basis, usable = found or _by_gram_matrix(tall, scale, rank)
    bases = {short: basis} | ({long: _orthonormal(tall.times(basis * scale))} if long in previous else {})
    return Found({left: _aligned(bases[left], basis) for left, basis in previous.items()}, usable)


def columns_multiplied(short_side: int, rank: int, device: torch.device) -> int:
    """By about how many columns `fast_bases` multiplies a matrix in all; 0 if it reads the matrix itself."""
    rounds = 2 if reading_is_free(device) else _MOST_ROUNDS
    return 2 * (rounds + 1) * (rank + _EXTRA_COLUMNS) * _iterates(short_side, rank)


def _iterates(short_side: int, rank: int) -> bool:
    return short_side > max(128, 2 * (rank + _EXTRA_COLUMNS))


def _largest(matrices: Tensor) -> Tensor:
    return torch.maximum(matrices.amax((1, 2)), -matrices.amin((1, 2)))


def _unit_scale(largest: Tensor) -> Tensor:
    """A power of two, which changes no digit, and keeps squares within range."""
    return largest.log2().floor().nan_to_num(0.0, 0.0, 0.0).clamp(-100, 100).neg().exp2().view(-1, 1, 1)


def _usable(sizes: Tensor) -> list[bool]:
    return [0 < size < math.inf for size in sizes.tolist()]


def _aligned(basis: Tensor, previous: Tensor) -> Tensor:
    """`basis` with signs that suit the moments kept from `previous`; without one, signs that rounding cannot flip."""
    agreement = (basis * previous).sum(dim=1, keepdim=True)
    peak = basis.gather(1, basis.abs().argmax(dim=1, keepdim=True))
    return torch.where(torch.where(agreement == 0, peak, agreement) < 0, -basis, basis)


def _by_gram_matrix(tall: Tall, scale: Tensor, rank: int) -> tuple[Tensor, list[bool]]:
    _, vectors, usable = _eigen(_gram(slab * scale for slab in tall.slabs(_slab_rows(tall.shape[2]))))
    return _top(vectors, rank, scale.device), usable


def _by_subspace_iteration(
    tall: Tall, scale: Tensor, previous: Tensor, seeds: Sequence[int]
) -> tuple[Tensor, list[bool]] | None:
    """None if a spectrum is too flat for a few rounds to settle."""
    rank, device = previous.shape[2], previous.device
    image, grams = tall.times(_start(previous, seeds) * scale), []
    energies = torch.empty(0, len(seeds), rank + _EXTRA_COLUMNS, device="cpu")
    for done in range(1, _MOST_ROUNDS + 1):
        span = _orthonormal(tall.times(image.mul_(scale), transposed=True))
        image = tall.times(span * scale)
        grams.append(_gram(image.split(_slab_rows(image.shape[2]), dim=1)))
        if done == _MOST_ROUNDS or (done > 1 and reading_is_free(device)):
            values, vectors, usable = _eigen(torch.cat(grams[-3:]))
            energies, grams = torch.cat([energies, values.view(-1, *energies.shape[1:]).cpu()]), []
            usable = usable[-len(seeds) :]
            if all(not usable[at] or _has_settled(energies[-3:, at], rank) for at in range(len(seeds))):
                return span @ _top(vectors[-len(seeds) :], rank, device), usable
    return None


def _start(previous: Tensor, seeds: Sequence[int]) -> Tensor:
    count, width, rank = previous.shape
    start = previous.new_empty(count, width, rank + _EXTRA_COLUMNS)
    for columns, seed in zip(start, seeds, strict=True):
        columns.normal_(
            std=_NOISE_ON_PREVIOUS / math.sqrt(width), generator=torch.Generator(start.device).manual_seed(seed)
        )
    start[..., :rank] += torch.nn.functional.normalize(previous, dim=1)
    return start


def _has_settled(energies: Tensor, rank: int) -> bool:
    """Whether little energy is still to come. Each row has a round's energy along each direction, in rising order."""
    *earlier, before, now = energies[:, -rank:].sum(dim=1).tolist()
    weakest, weakest_kept = energies[-1, [0, -rank]].tolist()
    # What each round leaves of the last one's gain: in theory, and as far as it has been seen.
    shrink = (max(weakest, 0) / weakest_kept) ** 2 if weakest_kept > 0 else 0.0
    if earlier:
        shrink = max(shrink, (now - before) / (before - earlier[0]) if before > earlier[0] else 1.0)
    shrink = min(shrink, 0.95)
    return (now - before) * shrink / (1 - shrink) <= _ALLOWED_SHORTFALL * now


def _slab_rows(width: int) -> int:
    return max(256, _GRAM_SLAB // width)


def _gram(slabs: Iterable[Tensor]) -> Tensor:
    """In fp64, since squaring would drown the small singular values."""
    gram = None
    for slab in slabs:
        rows = slab.to(widest_float(slab.device))
        gram = rows.mT @ rows if gram is None else gram.baddbmm_(rows.mT, rows)
    assert gram is not None
    return gram


def _eigen(grams: Tensor) -> tuple[Tensor, Tensor, list[bool]]:
    """Values and vectors in rising order, and which matrices are usable. Here the host waits for the device."""
    grams = grams.cpu() if grams.shape[1] <= _LARGEST_ON_HOST else grams
    usable = _usable(grams.diagonal(dim1=1, dim2=2).sum(dim=1))
    values, vectors = factorise("eigh", grams if all(usable) else grams.nan_to_num(0.0, 0.0, 0.0))
    return values, vectors, usable


def _top(vectors: Tensor, rank: int, device: torch.device) -> Tensor:
    return vectors[..., -rank:].flip(2).float().to(device)


def _orthonormal(columns: Tensor) -> Tensor:
    return factorise("qr", columns)[0]
