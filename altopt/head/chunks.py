"""The gradient of the logits, `D`, a few tokens at a time, and the head's gradient `Dᵀh` as sums over those chunks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from altopt.kernels.backends import Backend
from altopt.kernels.softmax.spec import Curve, SoftmaxJob, Summary, softmax_gradient

_CHUNK_VALUES, SLAB_VALUES = 1 << 24, 1 << 22
_FP16_GAIN = 1024.0
"""It keeps small probabilities from underflow. A `GradScaler`'s factor arrives too late for that."""
_ALL = slice(None)


def chunk_height(tokens: int, words: int, weights: int) -> int:
    """The tokens in a chunk. A head with many weights gets larger chunks, since every chunk reads all of it."""
    most = max(1, max(_CHUNK_VALUES, weights // 8) // words)
    return tokens and math.ceil(tokens / math.ceil(tokens / most))


@dataclass
class Chunks:
    """Each token's row of `D` is the gradient of its own loss, divided by `unit`. Weights come later, in fp32."""

    backend: Backend
    hidden: Tensor
    matrix: Tensor
    bias: Tensor | None
    targets: Tensor
    curve: Curve
    summary: Tensor | None = None
    """A pass over whole rows leaves it. Later passes need only those columns of the logits that they are asked for."""
    kept: Tensor | None = None
    """All of `D`, if that is a single chunk."""
    shares: tuple[Tensor, Tensor] | None = None
    """If these are given, a token's loss is so much of its cross-entropy plus so much of its entropy."""

    @property
    def gain(self) -> float:
        return _FP16_GAIN if self.matrix.dtype is torch.float16 else 1.0

    @property
    def unit(self) -> float:
        return self.curve.slope / self.gain

    @property
    def are_one(self) -> bool:
        return chunk_height(count := len(self.hidden), len(self.matrix), self.matrix.numel()) == count

    def each(self, words: slice = _ALL) -> Iterator[tuple[slice, Tensor]]:
        """Some tokens, with these columns of their rows of `D`. Each chunk overwrites the one before."""
        if self.kept is not None:
            yield _ALL, self.kept[:, words]
            return
        # Whole rows are summarised afresh, since their products may round otherwise than before, as without TF32.
        matrix, count, is_summarised = self.matrix[words], len(self.hidden), words != _ALL or bool(self.shares)
        if self.summary is None or not is_summarised:
            self.summary = self.hidden.new_empty(count, len(Summary._fields), dtype=torch.float32)
        if not count:
            return
        height = chunk_height(count, len(matrix), self.matrix.numel())
        buffer, targets = matrix.new_empty(height, len(matrix)), self.targets
        targets = targets - words.start if words.start else targets
        for tokens in (slice(top, top + height) for top in range(0, count, height)):
            chunk = buffer[: len(hidden := self.hidden[tokens])]
            if self.bias is None:
                torch.mm(hidden, matrix.t(), out=chunk)
            else:
                torch.addmm(self.bias[words], hidden, matrix.t(), out=chunk)
            job = SoftmaxJob(chunk, targets[tokens], self.summary[tokens], self.curve, self.gain, is_summarised)
            of_entropy = _entropy_gradient(job).mul_(self.shares[1][tokens, None]) if self.shares else None
            softmax_gradient(self.backend, job)
            if self.shares and of_entropy is not None:
                chunk.copy_(of_entropy.addcmul_(chunk, self.shares[0][tokens, None]))
            if height == count and words == _ALL:
                self.kept = chunk
            yield tokens, chunk


def _entropy_gradient(job: SoftmaxJob) -> Tensor:
    """It is in the same unit as the gradient that the job leaves."""
    (outer, inner), summary = job.curve, Summary(*job.summary[..., None].unbind(1))
    capped = job.products.float().mul(inner).tanh_() if inner else job.products
    logs = (capped - summary.largest).mul_(outer).sub_(summary.log_sum).clamp_(min=-200)
    gradient = logs.exp().mul_(logs.add_(summary.entropy)).mul_(-job.gain)
    return gradient.mul_(capped.square_().neg_().add_(1)) if inner else gradient


class ChunkSum:
    """`Dᵀ · diag(weights) · inputs`, or its product with some `columns`, added up in fp32 as the chunks come."""

    def __init__(
        self,
        height: int,
        inputs: Tensor,
        weights: Tensor,
        columns: Tensor | None = None,
        transposed: bool = False,
        exactly: bool = False,
    ) -> None:
        self.columns, self.transposed = columns, transposed
        self._inputs, self._weights, self._exactly = inputs, weights, exactly
        self._near = None if columns is None else columns.to(weights.device)
        width = (inputs if columns is None else columns).shape[1]
        self.total = weights.new_zeros(inputs.shape[1] if transposed else height, width, dtype=torch.float32)

    def add(self, tokens: slice, chunk: Tensor) -> None:
        inputs = self._inputs[tokens].float() * self._weights[tokens, None]
        if self._near is not None and self.transposed:
            self._add_product(images := inputs.new_zeros(len(chunk), self._near.shape[1]), chunk, self._near)
            self.total.addmm_(inputs.t(), images)
        else:
            self._add_product(self.total, chunk.t(), inputs if self._near is None else inputs @ self._near)

    def over(self, chunks: Iterator[tuple[slice, Tensor]]) -> Tensor:
        with torch.autocast(self.total.device.type, enabled=False):
            for tokens, chunk in chunks:
                self.add(tokens, chunk)
        return self.total

    def _add_product(self, total: Tensor, chunk: Tensor, other: Tensor) -> None:
        if chunk.dtype is torch.float32:
            total.addmm_(chunk, other)
            return
        sizes = None
        if not self._exactly:
            if chunk.dtype is torch.float16:  # With columns of this size, no sum can overflow, whatever the loss scale.
                other = other / (sizes := other.abs().sum(0).mul_(_FP16_GAIN / 2**14).clamp_(min=1e-30))
            other = other.to(chunk.dtype)
        rows = max(1, SLAB_VALUES // (chunk if self._exactly else total).shape[1])
        for part, slab in zip(total.split(rows), chunk.split(rows), strict=True):
            product = slab.to(other.dtype) @ other
            part.add_(product) if sizes is None else part.addcmul_(product, sizes)


class HeadGradient:
    """The gradient of a head's weight, for a projected weight to read. It holds at most one chunk."""

    def __init__(self, chunks: Chunks, weights: Tensor, ready: ChunkSum | None) -> None:
        """`ready` is a product that has been taken already, with these weights."""
        self._chunks, self._weights, self._ready = chunks, weights, ready

    def times(self, columns: Tensor, transposed: bool = False, *, exactly: bool = False) -> Tensor:
        chunks, ready = self._chunks, self._ready
        if ready and ready.columns is columns and ready.transposed == transposed and not exactly:
            self._ready = None  # The caller may write to it.
            return ready.total.to(columns)
        total = ChunkSum(len(chunks.matrix), chunks.hidden, self._weights, columns, transposed, exactly)
        return total.over(chunks.each()).to(columns)

    def rows(self, rows: slice) -> Tensor:
        chunks, ready = self._chunks, self._ready
        if ready and ready.columns is None and rows == _ALL:
            self._ready = None
            return ready.total
        return ChunkSum(len(chunks.matrix[rows]), chunks.hidden, self._weights).over(chunks.each(rows))

    def whole(self, dtype: torch.dtype) -> Tensor:
        """From a chunk that was kept, a narrow gradient is written slab by slab, and never exists in fp32."""
        if dtype is torch.float32 or self._chunks.kept is None:
            return self.rows(_ALL).to(dtype)
        whole = torch.empty_like(self._chunks.matrix, dtype=dtype)
        height = max(1, SLAB_VALUES // whole.shape[1])
        for rows in (slice(top, top + height) for top in range(0, len(whole), height)):
            whole[rows] = self.rows(rows)
        return whole
