"""The two draws, of samples and of token rows, from a generator of their own."""

import hashlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from altopt._warnings import warn
from altopt.kernels.backends import Backend, select_backend
from altopt.kernels.sampling import spec as sampling
from altopt.kernels.sampling.spec import CERTAIN, WORTH_PACKING, Draw, Rows, on_host
from altopt.models.rows import as_matrix
from altopt.vcas.peers import is_distributed
from altopt.vcas.selection import Selection

_RANK_STRIDE = 0x9E3779B1  # Replicas share a generator state, so that one checkpoint serves all, yet draw differently.


def seeded_generator(*key: object) -> torch.Generator:
    """Hashing keeps the stream apart from that of the global generator, which may have the same seed."""
    digest = hashlib.blake2b(repr(key).encode(), digest_size=7).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest))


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

    def keep_samples(
        self, grad: Tensor, norms: Tensor, target: float, budget: float | None = None
    ) -> tuple[Selection, Tensor]:
        """Returns the drawn samples, and their part of `grad` over their probabilities. A budget costs a GPU a wait."""
        backend = self.backend(grad)
        draw = self.draw(backend, norms, target) if budget is None else self._within(backend, norms, target, budget)
        kept = sampling.gather_rows(backend, Rows(as_matrix(grad.flatten(1)), draw.chosen), draw.scale)
        is_counted = budget is not None or on_host(backend, grad)
        selection = Selection(draw.chosen, len(grad), None if is_counted else draw.drawn)
        return selection, kept.view(len(kept), *grad.shape[1:])

    def _within(self, backend: Backend, norms: Tensor, share: float, budget: float) -> Draw:
        """A draw that must keep nearly all the live samples keeps all: to drop one now and then would save nothing."""
        draw = self.draw(backend, norms, share, budget=budget)
        counts = draw.drawn, draw.probabilities.sum(), norms.count_nonzero()
        drawn, expected, live = torch.stack([each.float() for each in counts]).tolist()
        if WORTH_PACKING * live < expected < live:
            draw, drawn = sampling.draw(backend, norms, 1, 0, budget=0.0), live
        return trimmed(draw, int(drawn))

    def draw(
        self,
        backend: Backend,
        scores: Tensor,
        target: float,
        factors: Tensor | None = None,
        survivors: tuple[Tensor, int] | None = None,
        budget: float | None = None,
    ) -> Draw:
        """As `sampling.draw`, and trimmed where the count costs nothing to read."""
        if scores.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a CUDA graph would replay one random number for ever, and so bias VCAS's gradient")
        survivors = survivors and (survivors[0].to(scores.device), survivors[1])  # A block may span two devices.
        offset = self.offset()
        draw = sampling.draw(backend, scores, target, offset, factors=factors, survivors=survivors, budget=budget)
        return trimmed(draw, int(draw.drawn)) if on_host(backend, scores) else draw

    def offset(self) -> int:
        """The random bits of one draw."""
        rank = dist.get_rank() if is_distributed() else 0
        return (self._bits.random_(0, CERTAIN, generator=self.generator).tolist() + rank * _RANK_STRIDE) % CERTAIN


def trimmed(draw: Draw, drawn: int) -> Draw:
    """The draw without its unused slots, so that nothing is spent on them."""
    used = max(1, drawn)
    return draw if used == draw.chosen.numel() else Draw(draw.chosen[:used], draw.scale[:used], *draw[2:])
