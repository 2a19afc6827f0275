"""The top singular vectors of a batch of gradient matrices.

A search has two halves. `sketch` finds a span of a few more columns than the rank, by products alone. `solved` then
takes the small Gram matrices of many sketches to the host in one read, and their eigenvectors choose within each span.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from altopt.kernels.backends import Backend
from altopt.kernels.linalg import factorise
from altopt.kernels.precision import widest_float
from altopt.kernels.projection.spec import ProjectJob, project

_EXTRA_COLUMNS = 16
_NOISE_ON_PREVIOUS = 0.3  # The new gradient may have nothing in the previous subspace.
_MOST_ROUNDS, _UNCHECKED_ROUNDS = 6, 3
_ALLOWED_SHORTFALL = 0.005  # Of the energy; the promise is 1%, and the estimate of what is missing runs low.
_FIRST_SHIFT, _LATER_SHIFT = 1e-5, 1e-8
"""A round keeps this share of its old span. That fills in where the gradient has no more directions, and bounds the
condition for Cholesky's method. After the first round the columns are nearly apart, so less will do."""
_NO_ENERGY = 1e-7  # Of the strongest direction's. It is above the rounding of a gradient in bf16.
_GRAM_SLAB = 1 << 20
_LARGEST_ON_HOST = 320  # Up to this side, the host solves an eigenproblem sooner than a GPU.


class Tall(Protocol):
    """A batch of matrices, none wider than it is high. They need not exist whole. All results are fp32."""

    @property
    def shape(self) -> tuple[int, int, int]: ...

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

    def times(self, columns: Tensor, transposed: bool = False) -> Tensor:
        if self.backend.name != "cpp":  # Only that kernel gains enough on torch's product to pay for writing a plan.
            return (self._tall.mT if transposed else self._tall) @ columns
        product = columns.new_empty(len(columns), self.shape[2 if transposed else 1], columns.shape[2])
        project(self.backend, [ProjectJob(self._tall, transposed, columns.contiguous(), product)])
        return product

    def slabs(self, rows: int) -> Iterator[Tensor]:
        return iter(self._tall.split(rows, dim=1))

    @property
    def _tall(self) -> Tensor:
        return self.matrices.mT if self.is_wide else self.matrices


class Sketch(NamedTuple):
    span: Tensor | None
    """Orthonormal columns, or None for the whole space."""
    grams: Tensor
    """The Gram matrices of the matrices' images of their spans, for the last rounds: (rounds, batch, side, side)."""
    size: Tensor
    """For each matrix, a divisor that keeps squares within range."""


class Spectrum(NamedTuple):
    """The eigenvalues and eigenvectors of some Gram matrices, strongest first. Those of no use count as zeros."""

    energies: Tensor
    vectors: Tensor

    def directions(self) -> Tensor:
        """How many directions of each have energy. It is 0 for a gradient that is all zero or not finite."""
        return (self.energies > _NO_ENERGY * self.energies[..., :1]).sum(dim=-1)

    def top(self, rank: int, device: torch.device) -> Tensor:
        return self.vectors[..., :rank].float().contiguous().to(device, non_blocking=True)


class Found(NamedTuple):
    by_side: dict[bool, Tensor]
    """A batch of bases for each side. True is the left one."""
    directions: list[int]
    """How many directions each gradient has, at least. With none, its bases mean nothing."""


def reading_is_free(device: torch.device) -> bool:
    """Whether the host can read a result at no cost. On a GPU it would wait for all queued work."""
    return device.type == "cpu"


def iterates(short_side: int, rank: int) -> bool:
    """Whether a search iterates. In a small space it is cheaper to take the matrix's own Gram matrix."""
    return short_side > max(128, 2 * (rank + _EXTRA_COLUMNS))


def columns_multiplied(short_side: int, rank: int) -> int:
    """By about how many columns a search multiplies a matrix in all; 0 if it reads the matrix itself."""
    return 2 * _UNCHECKED_ROUNDS * (rank + _EXTRA_COLUMNS) * iterates(short_side, rank)


def search_bytes(long_side: int, rank: int) -> int:
    """About the most that a search holds for a sum that is never formed: three images, and two slabs in fp64."""
    image = long_side * (rank + _EXTRA_COLUMNS)
    return 3 * 4 * image + 2 * 8 * min(image, _GRAM_SLAB)


def exact_bases(matrices: Tensor, rank: int) -> Found:
    """Both sides, by the SVD."""
    size = torch.maximum(matrices.amax((1, 2)), -matrices.amin((1, 2)))
    unit = size.log2().floor().nan_to_num(0.0, 0.0, 0.0).clamp(-100, 100).neg().exp2()  # It changes no digit.
    scaled = (matrices * unit.view(-1, 1, 1)).nan_to_num_(0.0, 0.0, 0.0)
    left, _, right = factorise("svd", scaled, full_matrices=False)
    return Found(
        {True: left[..., :rank], False: right[:, :rank].mT}, [rank * (0 < s < math.inf) for s in size.tolist()]
    )


def sketch(tall: Tall, previous: Tensor, seeds: Sequence[int]) -> Sketch:
    """Start from `previous`, a batch of bases of the short side, which may be zeros. Only a CPU stops early."""
    rank, grams = previous.shape[2], list[Tensor]()
    span, image, size = _start(tall, _widened(previous), seeds)
    if not iterates(tall.shape[2], rank):
        return _whole_space(tall, size)
    for done in range(_MOST_ROUNDS):
        span, _ = _round(tall, span, image, is_first=not done)
        image = tall.times(_over(span, size))
        grams = [*grams[-2:], gram_of(image)]
        if done and reading_is_free(size.device) and _has_settled(_energies(torch.stack(grams)), rank):
            break
    return Sketch(span.float(), torch.stack(grams), size)


def unchecked_span(tall: Tall, previous: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """A span for one matrix, found without reading anything, and a Gram matrix that tells how well it is founded.

    The span has the previous basis, and zeros, if the matrix is all zero or not finite.
    """
    span, image, size = _start(tall, fallback := _widened(previous[None]), [seed])
    for done in range(_UNCHECKED_ROUNDS):
        span, gram = _round(tall, span, tall.times(_over(span, size)) if done else image, is_first=not done)
    return torch.where(gram[0, 0, 0] > 0, span[0].float(), fallback[0]), gram[0]


def solved(grams: Sequence[Tensor]) -> list[Spectrum]:
    """The spectra of these stacks of Gram matrices. The host waits once for a device, and again for each large one."""
    near = list(grams)
    for device in {each.device for each in grams if not each.is_cpu}:
        if small := [
            at for at, each in enumerate(grams) if each.device == device and each.shape[-1] <= _LARGEST_ON_HOST
        ]:
            parts = torch.cat([grams[at].flatten() for at in small]).cpu().split([grams[at].numel() for at in small])
            for at, part in zip(small, parts, strict=True):
                near[at] = part.view(grams[at].shape)
    found = (factorise("eigh", _finite(each)) for each in near)
    return [Spectrum(values.flip(-1).cpu(), vectors.flip(-1)) for values, vectors in found]


def bases_from(
    tall: Callable[[], Tall], sketched: Sketch, spectrum: Spectrum, previous: dict[bool, Tensor], short: bool
) -> Found:
    """On the sides of `previous`, with at least 99% of the exact bases' energy. `short` is the shorter side.

    It asks for the matrices again only for a flat spectrum, or for the longer side.
    """
    rank, (span, _, size) = next(iter(previous.values())).shape[-1], sketched
    if span is not None and not _has_settled(spectrum.energies, rank):  # The spectrum is too flat for a few rounds.
        span, [spectrum] = None, solved([_whole_space(tall(), size).grams])
    last = Spectrum(spectrum.energies[-1], spectrum.vectors[-1])
    bases = {short: last.top(rank, size.device) if span is None else span @ last.top(rank, size.device)}
    if (not short) in previous:
        bases[not short] = factorise("qr", tall().times(bases[short] / size))[0]
    by_side = {left: bases[left] * signs(bases[left], basis) for left, basis in previous.items()}
    return Found(by_side, last.directions().tolist())


def signs(basis: Tensor, previous: Tensor) -> Tensor:
    """The signs that suit the moments kept from `previous`; without one, signs that rounding cannot flip."""
    agreement = (basis * previous).sum(dim=1, keepdim=True)
    peak = basis.gather(1, basis.abs().argmax(dim=1, keepdim=True))
    return torch.where(agreement == 0, peak, agreement).ge(0).mul(2.0).sub_(1)


def gram_of(images: Tensor) -> Tensor:
    return _gram(images.split(_slab_rows(images.shape[2]), dim=1))


def _widened(previous: Tensor) -> Tensor:
    return torch.nn.functional.pad(previous, (0, _EXTRA_COLUMNS))


def _start(tall: Tall, previous: Tensor, seeds: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """A first span, its image over the matrices' sizes, and those sizes."""
    start, spread = torch.empty_like(previous), _NOISE_ON_PREVIOUS / math.sqrt(previous.shape[1])
    for columns, seed in zip(start, seeds, strict=True):
        columns.normal_(std=spread, generator=torch.Generator(start.device).manual_seed(seed))
    image = tall.times(start.add_(previous))
    size = image.abs().amax((1, 2), keepdim=True).clamp_(min=torch.finfo(torch.float32).tiny)
    return start, image.div_(size), size


def _round(tall: Tall, span: Tensor, image: Tensor, is_first: bool) -> tuple[Tensor, Tensor]:
    """The next span, in the widest float, and the Gram matrix of its columns before they were made orthonormal."""
    columns, dtype = tall.times(image, transposed=True), widest_float(span.device)
    if dtype is not torch.float64:  # Cholesky's method would square a condition that fp32 can barely hold.
        columns = columns.div_(columns.abs().amax((1, 2), keepdim=True)).nan_to_num_(0.0, 0.0, 0.0)
        return factorise("qr", columns)[0], columns.mT @ columns
    norm = torch.linalg.vector_norm(columns, dim=(1, 2), keepdim=True, dtype=dtype)
    columns = torch.addcmul(columns, span, norm, value=_FIRST_SHIFT if is_first else _LATER_SHIFT)
    factor = torch.linalg.cholesky_ex(gram := columns.mT @ columns, upper=True).L
    return torch.linalg.solve_triangular(factor, columns, upper=True, left=False), gram


def _over(span: Tensor, size: Tensor) -> Tensor:
    return torch.div(span, size, out=size.new_empty(span.shape))


def _whole_space(tall: Tall, size: Tensor) -> Sketch:
    return Sketch(None, _gram(slab / size for slab in tall.slabs(_slab_rows(tall.shape[2])))[None], size)


def _has_settled(energies: Tensor, rank: int) -> bool:
    """Whether little energy is still to come for any matrix. `energies` is (rounds, batch, directions)."""
    for own in energies.unbind(1):
        *earlier, before, now = own[:, :rank].sum(dim=1).tolist()
        weakest, weakest_kept = own[-1, [-1, rank - 1]].tolist()
        # What each round leaves of the last one's gain: in theory, and as far as it has been seen.
        shrink = (max(weakest, 0) / weakest_kept) ** 2 if weakest_kept > 0 else 0.0
        if earlier:
            shrink = max(shrink, (now - before) / (before - earlier[0]) if before > earlier[0] else 1.0)
        shrink = min(shrink, 0.95)
        if (now - before) * shrink / (1 - shrink) > _ALLOWED_SHORTFALL * now:
            return False
    return True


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


def _finite(grams: Tensor) -> Tensor:
    return grams.where(grams.sum((-2, -1), keepdim=True).isfinite(), 0.0)


def _energies(grams: Tensor) -> Tensor:
    return factorise("eigvalsh", _finite(grams))[0].flip(-1)
