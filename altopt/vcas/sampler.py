"""The two draws, of samples and of token rows, from a generator of their own."""

import hashlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from altopt._warnings import warn
from altopt.kernels.backends import Backend, select_backend
from altopt.kernels.sampling import spec as sampling
from altopt.kernels.sampling.spec import CERTAIN, Draw, Rows
from altopt.vcas.peers import is_distributed
from altopt.vcas.selection import Selection

_RANK_STRIDE = 0x9E3779B1  # Replicas share a generator state, so that one checkpoint serves all, yet draw differently.


def seeded_generator(*key: object) -> torch.Generator:
    """Hashing keeps the stream apart from that of the global generator, which may have the same seed."""
    digest = hashlib.blake2b(repr(key).encode(), digest_size=7).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest))


def as_matrix(tensor: Tensor) -> Tensor:
    """One row for each position along the leading axes."""
    matrix = tensor.flatten(0, -2) if tensor.ndim > 1 else tensor[None]
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


class Sampler:
    def __init__(self, backend: str, generator: torch.Generator) -> None:
        self.backend_name, self.generator = backend, generator
        self._bits: Any = torch.zeros((), dtype=torch.int64, device="cpu")

    def backend(self, tensor: Tensor) -> Backend:
        if tensor.dtype is torch.float64 and self.backend_name == "auto":
            warn("VCAS is on its slow path, the 'reference' backend (no other reads float64)")
            return select_backend("reference", tensor.device)
        return select_backend(self.backend_name, tensor.device)

    def sample_norms(self, grad: Tensor) -> Tensor:
        # Token by token first: a few very long rows would leave most of a GPU idle.
        backend = self.backend(grad)
        tokens = sampling.row_norms(backend, Rows(as_matrix(grad)))
        return sampling.row_norms(backend, Rows(tokens.view(len(grad), -1)))

    def keep_samples(self, grad: Tensor, norms: Tensor, target: float) -> tuple[Selection, Tensor]:
        """Draw `target` samples on average. Returns them, and their part of `grad` over their probabilities."""
        backend = self.backend(grad)
        draw = self.draw(backend, norms, target)
        kept = sampling.gather_rows(backend, Rows(as_matrix(grad.flatten(1)), draw.chosen), draw.scale)
        selection = Selection(draw.chosen, len(grad), None if on_host(backend, grad) else draw.drawn)
        return selection, kept.view(len(kept), *grad.shape[1:])

    def draw(
        self,
        backend: Backend,
        scores: Tensor,
        target: float,
        factors: Tensor | None = None,
        survivors: tuple[Tensor, int] | None = None,
    ) -> Draw:
        """Where the count costs nothing to read, unused slots are cut off, so that nothing is spent on them."""
        if scores.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a CUDA graph would replay one random number for ever, and so bias VCAS's gradient")
        survivors = survivors and (survivors[0].to(scores.device), survivors[1])  # A block may span two devices.
        draw = sampling.draw(backend, scores, target, self.offset(), factors=factors, survivors=survivors)
        if not on_host(backend, scores):
            return draw
        used = max(1, int(draw.drawn))
        return draw if used == draw.chosen.numel() else Draw(draw.chosen[:used], draw.scale[:used], *draw[2:])

    def offset(self) -> int:
        """The random bits of one draw."""
        rank = dist.get_rank() if is_distributed() else 0
        return (self._bits.random_(0, CERTAIN, generator=self.generator).tolist() + rank * _RANK_STRIDE) % CERTAIN


def on_host(backend: Backend, tensor: Tensor) -> bool:
    return tensor.is_cpu and backend.name in ("cpp", "reference")
