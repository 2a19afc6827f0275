"""The top singular vectors of one finite fp32 matrix whose largest entry is near 1."""

import torch
from torch import Tensor

from altopt.kernels.backends import Backend
from altopt.kernels.linalg import factorise
from altopt.kernels.precision import widest_float
from altopt.kernels.projection.spec import ProjectJob, project

_EXTRA_COLUMNS = 16
_POWER_ITERATIONS = range(2, 7)
_ALLOWED_SHORTFALL = 0.003  # Of the energy; the promise is 1%, and the estimate of what is missing runs low.
_GRAM_SLAB = 1 << 20


def exact_bases(matrix: Tensor, rank: int) -> dict[bool, Tensor]:
    """Both bases by the SVD, keyed by whether they are the left one."""
    left, _, right = factorise("svd", matrix, full_matrices=False)
    return {True: left[:, :rank], False: right[:rank].mT}


def fast_bases(backend: Backend, matrix: Tensor, rank: int, sides: tuple[bool, ...], seed: int) -> dict[bool, Tensor]:
    """The bases on `sides`, with at least 99% of the exact ones' energy."""
    left = matrix.shape[0] < matrix.shape[1]
    tall = matrix.mT if left else matrix
    short_basis = None
    if tall.shape[1] > max(128, 2 * (rank + _EXTRA_COLUMNS)):
        short_basis = _by_subspace_iteration(backend, tall, rank, seed)
    if short_basis is None:
        short_basis = _by_gram_matrix(tall, rank)[1]
    bases = {left: short_basis}
    if (not left) in sides:
        bases[not left] = _orthonormal(_times(backend, tall, short_basis))
    return bases


def aligned(basis: Tensor, previous: Tensor) -> Tensor:
    """`basis` with signs that suit the moments kept from `previous`; without one, signs that rounding cannot flip."""
    agreement = (basis * previous).sum(dim=0)
    peak = basis.gather(0, basis.abs().argmax(dim=0, keepdim=True)).squeeze(0)
    return torch.where(torch.where(agreement == 0, peak, agreement) < 0, -basis, basis)


def _by_gram_matrix(tall: Tensor, rank: int) -> tuple[float, Tensor]:
    """The energy of the top right singular vectors, and those. In fp64, since squaring would drown the small ones."""
    precise = widest_float(tall.device)
    gram = tall.new_zeros(tall.shape[1], tall.shape[1], dtype=precise)
    for slab in tall.split(max(256, _GRAM_SLAB // tall.shape[1])):
        rows = slab.to(precise)
        gram.addmm_(rows.mT, rows)
    energies, vectors = factorise("eigh", gram)
    return float(energies[-rank:].sum()), vectors[:, -rank:].flip(1).float()


def _by_subspace_iteration(backend: Backend, tall: Tensor, rank: int, seed: int) -> Tensor | None:
    """None if the spectrum is too flat for a few iterations to settle."""
    generator = torch.Generator().manual_seed(seed)  # On the CPU, so that every device draws the same.
    image = torch.randn(len(tall), rank + _EXTRA_COLUMNS, generator=generator, dtype=torch.float32, device="cpu")
    image, energies = image.to(tall.device), []
    for iteration in range(_POWER_ITERATIONS.stop):
        span = _orthonormal(_times(backend, tall.mT, image))
        image = _times(backend, tall, span)
        energy, rotation = _by_gram_matrix(image, rank)
        energies.append(energy)
        if iteration in _POWER_ITERATIONS and _has_settled(*energies[-3:]):
            return span @ rotation
    return None


def _has_settled(first: float, second: float, third: float) -> bool:
    """Whether little energy is still to come, if the gains keep shrinking as they did."""
    gain = third - second
    shrink = min(gain / (second - first), 0.95) if second > first else 0.95
    return gain * shrink / (1 - shrink) <= _ALLOWED_SHORTFALL * third


def _times(backend: Backend, matrix: Tensor, columns: Tensor) -> Tensor:
    product = columns.new_empty(len(matrix), columns.shape[1])
    project(backend, [ProjectJob(matrix, False, columns.contiguous(), product)])
    return product


def _orthonormal(columns: Tensor) -> Tensor:
    return factorise("qr", columns)[0]
