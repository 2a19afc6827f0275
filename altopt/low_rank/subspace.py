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
from altopt.kernels.linalg import factorise, largest_in
from altopt.kernels.precision import widest_float
from altopt.kernels.projection.spec import ProjectJob, project

_EXTRA_COLUMNS = 16
_NOISE_ON_PREVIOUS = 0.3  # The new gradient may have nothing in the previous subspace.
_MOST_ROUNDS, _UNCHECKED_ROUNDS = 6, 3
_ALLOWED_SHORTFALL = 0.01  # Of the energy.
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
    """(rounds, batch, side, side). Their eigenvectors choose within the span. Their eigenvalues are the energies of
    those directions in the whole space, and otherwise the squares of the energies."""
    size: Tensor
    """For each matrix, a divisor that keeps squares within range."""
    rounds: int = 0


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


def search_bytes(long_side: int, short_side: int, rank: int) -> int:
    """About the most that a search holds beside its matrix: three images, or one and some slabs."""
    image = 4 * long_side * (rank + _EXTRA_COLUMNS)
    return 3 * image if iterates(short_side, rank) else image + min(16 * _GRAM_SLAB, 12 * long_side * short_side)


def further_bytes(size: int, rank: int) -> int:
    """What the further columns of a GPU's refresh add to projections or bases of this size."""
    return size * _EXTRA_COLUMNS // rank


def choosing_bytes(projections: int, rank: int) -> int:
    """What a GPU's refresh adds to projections of so many bytes: further columns, and in the step a batch and slabs."""
    wider = further_bytes(projections, rank)
    return wider + min(projections + wider, 16 * _GRAM_SLAB) + min(2 * (projections + wider), 16 * _GRAM_SLAB)


def exact_bases(matrices: Tensor, rank: int) -> Found:
    """Both sides, by the SVD."""
    size = largest_in(matrices)
    unit = size.log2().floor().nan_to_num(0.0, 0.0, 0.0).clamp(-100, 100).neg().exp2()  # It changes no digit.
    scaled = (matrices * unit.view(-1, 1, 1)).nan_to_num_(0.0, 0.0, 0.0)
    left, _, right = factorise("svd", scaled, full_matrices=False)
    return Found(
        {True: left[..., :rank], False: right[:, :rank].mT}, [rank * (0 < s < math.inf) for s in size.tolist()]
    )


def sketch(tall: Tall, previous: Tensor, seeds: Sequence[int]) -> Sketch:
    """Start from `previous`, a batch of bases of the short side, which may be zeros. Only a CPU stops early."""
    rank, span = previous.shape[2], _start(_widened(previous), seeds)
    if not iterates(tall.shape[2], rank):
        return _whole_space(tall, _first_image(tall, span)[1])
    span = _orthonormal(span.to(widest_float(span.device)))[0]  # So that the first round's energies count too.
    (image, size), grams, energies = _first_image(tall, span.float()), list[Tensor](), list[Tensor]()
    for rounds in range(1, _MOST_ROUNDS + 1):
        image = tall.times(_over(span, size)) if rounds > 1 else image
        span, factor, failed = _round(tall, span, image, is_first=rounds == 1)
        grams.append((factor @ factor.mT).masked_fill_(failed.bool()[:, None, None], 0))
        if reading_is_free(size.device):
            energies.append(_energies(grams[-1]))
            if rounds > 1 and _has_settled(torch.stack(energies), rank, rounds):
                break
    return Sketch(span.float(), torch.stack(grams[-3:]), size, rounds)


def unchecked_span(tall: Tall, previous: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """A span for one matrix, found without reading anything, and a Gram matrix that tells how well it is founded.

    The span has the previous basis, and zeros, if the matrix is all zero or not finite.
    """
    span = _start(fallback := _widened(previous[None]), [seed])
    image, size = _first_image(tall, span)
    for done in range(_UNCHECKED_ROUNDS):
        span, factor, _ = _round(tall, span, tall.times(_over(span, size)) if done else image, is_first=not done)
    gram = factor[0].mT @ factor[0]
    return torch.where(gram[0, 0] > 0, span[0].float(), fallback[0]), gram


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
    rank, (span, _, size, rounds) = next(iter(previous.values())).shape[-1], sketched
    if span is not None:
        spectrum = spectrum._replace(energies=spectrum.energies.clamp(min=0).sqrt())
        if not _has_settled(spectrum.energies, rank, rounds):  # The spectrum is too flat for a few rounds.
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


def _start(previous: Tensor, seeds: Sequence[int]) -> Tensor:
    start, spread = torch.empty_like(previous), _NOISE_ON_PREVIOUS / math.sqrt(previous.shape[1])
    for columns, seed in zip(start, seeds, strict=True):
        columns.normal_(std=spread, generator=torch.Generator(start.device).manual_seed(seed))
    return start.add_(previous)


def _first_image(tall: Tall, span: Tensor) -> tuple[Tensor, Tensor]:
    """The span's image over the matrices' sizes, and those sizes."""
    image = tall.times(span)
    size = image.abs().amax((1, 2), keepdim=True).clamp_(min=torch.finfo(torch.float32).tiny)
    return image.div_(size), size


def _round(tall: Tall, span: Tensor, image: Tensor, is_first: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The next span, in the widest float, as `_orthonormal` gives it."""
    columns, dtype = tall.times(image, transposed=True), widest_float(span.device)
    if dtype is not torch.float64:
        return _orthonormal(columns)
    norm = torch.linalg.vector_norm(columns, dim=(1, 2), keepdim=True, dtype=dtype)
    return _orthonormal(torch.addcmul(columns, span, norm, value=_FIRST_SHIFT if is_first else _LATER_SHIFT))


def _orthonormal(columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`Q` and `R` with `columns = QR`, and for each matrix a number that is zero unless that failed."""
    if columns.dtype is not torch.float64:  # Cholesky's method would square a condition that fp32 can barely hold.
        size = columns.abs().amax((1, 2), keepdim=True)
        span, factor = factorise("qr", (columns / size).nan_to_num_(0.0, 0.0, 0.0))
        return span, factor * size, size.new_zeros(len(size))
    factor, failed = torch.linalg.cholesky_ex(columns.mT @ columns, upper=True)
    return torch.linalg.solve_triangular(factor, columns, upper=True, left=False), factor, failed


def _over(span: Tensor, size: Tensor) -> Tensor:
    return torch.div(span, size, out=size.new_empty(span.shape))


def _whole_space(tall: Tall, size: Tensor) -> Sketch:
    size = size.log2().floor_().exp2_()  # It changes no digit, so the result does not depend on the seed.
    return Sketch(None, _gram(slab / size for slab in tall.slabs(_slab_rows(tall.shape[2])))[None], size)


def _has_settled(energies: Tensor, rank: int, rounds: int) -> bool:
    """Whether little energy is still to come for any matrix. `energies` is (last rounds, batch, directions).

    The constants were fitted on spectra from steep to flat, with and without spikes, from cold and warm starts.
    """
    for own in energies.unbind(1):
        *earlier, before, now = own[:, :rank].sum(dim=1).tolist()
        weakest, weakest_kept = own[-1, [-1, rank - 1]].tolist()
        gain, shrink = now - before, 0.0
        if earlier:  # What each round leaves of the last one's gain.
            shrink = min(gain / (before - earlier[-1]) if before > earlier[-1] else 1.0, 0.95)
        # Where the spectrum is flat around the rank, a round gains little even though much may be missing.
        hidden = rank * weakest_kept * (weakest / weakest_kept) ** (3 * rounds) / 2 if weakest_kept > 0 else 0.0
        if gain * max(0.08, shrink / (1 - shrink)) + hidden > _ALLOWED_SHORTFALL * now:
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
    return factorise("eigvalsh", _finite(grams))[0].flip(-1).clamp_(min=0).sqrt_()
