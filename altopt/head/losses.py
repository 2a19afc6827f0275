"""Each token's cross-entropy, as one autograd node on the head's input and weight.

A token's gradient is known in the forward pass, up to the factor that the backward pass brings. So the products that
need its chunk are taken at once, and a chunk is computed again only if that forecast fails.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from altopt import _compat
from altopt.head.chunks import Chunks, ChunkSum, HeadGradient
from altopt.head.lazy import Lazy
from altopt.kernels.backends import backend_on
from altopt.kernels.softmax.spec import Summary


def losses_of(logits: Any, targets: Tensor, ignored: int, *, is_summed: bool) -> tuple[Tensor, Tensor]:
    """The loss of each row of lazy logits, which is zero if its target is `ignored`; and which rows have a label.

    `is_summed` says that all losses will probably have the same weight.
    """
    is_labelled = targets != ignored
    targets = targets if ignored < 0 else targets.where(is_labelled, -1)
    return _apply(logits, targets, is_labelled, is_summed=is_summed, has_entropy=False)[0], is_labelled


def summarise(logits: Any, targets: Tensor, is_labelled: Tensor) -> Summary:
    """The figures of each row of lazy logits, of which `loss` and `entropy` have gradients.

    Those of a row without a label mean nothing, but for its loss of zero.
    """
    targets = targets.where(is_labelled, -1)
    loss, entropy, summary = _apply(logits, targets, is_labelled, is_summed=False, has_entropy=True)
    return Summary(*summary.unbind(1))._replace(loss=loss, entropy=entropy)


def _apply(logits: Any, targets: Tensor, is_labelled: Tensor, *, is_summed: bool, has_entropy: bool) -> Any:
    """The kernel takes a negative target for none."""
    operands = logits.lazy.operands
    if operands.deferral.checks_labels:
        _check_labels(targets, is_labelled, logits.lazy.layout.shape[1])
    operands.deferral.is_fused, hidden = True, logits.lazy.rows(operands.hidden)
    labels = targets.contiguous(), is_labelled, is_summed, has_entropy
    return _Losses.apply(hidden, operands.weight, operands.bias, logits, labels)


def _check_labels(targets: Tensor, is_labelled: Tensor, words: int) -> None:
    is_sound = (targets.clamp(0, words - 1) == targets) == is_labelled
    if not targets.is_cpu:
        _compat.assert_without_waiting(is_sound.all(), "a label is outside the vocabulary")
    elif not is_sound.all():
        raise IndexError(f"Target {int(targets[~is_sound][0])} is out of bounds for a vocabulary of {words}")


class _Losses(torch.autograd.Function):
    """The logits are an input too, so that their hooks run. They get a gradient only if a script wants to see it."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, logits: Any, labels: Any) -> tuple[Any, ...]:
        targets, is_labelled, is_summed, has_entropy = labels
        ctx.set_materialize_grads(False)
        with torch.autocast(hidden.device.type, enabled=False):
            work = _Work(logits.lazy, hidden.detach(), targets, is_labelled, ctx.needs_input_grad[:3])
            summary = work.forward(is_summed)
        ctx.held = work, logits, targets, is_labelled
        ctx.mark_non_differentiable(summary)
        figures = Summary(*summary.unbind(1))
        return figures.loss.clone(), figures.entropy.clone() if has_entropy else None, summary

    @staticmethod
    @_compat.never_traced
    def backward(ctx: Any, of_loss: Any, of_entropy: Any, _: None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if ctx.held is None:
            raise RuntimeError("a second backward pass through the fused head needs retain_graph=True in the first")
        work, logits, targets, is_labelled = ctx.held
        ctx.held = ctx.held if _compat.graph_is_retained() else None
        if of_loss is None and of_entropy is None:
            return (None,) * 5
        of_loss = torch.zeros_like(of_entropy) if of_loss is None else of_loss
        if logits.lazy.operands.were_modified:
            raise RuntimeError("the head's weights or inputs were modified by an inplace operation before backward()")
        if torch.is_grad_enabled() or logits.lazy.operands.is_watched:
            whole = _whole_gradient(logits, targets.clamp(min=0), of_loss, of_entropy).where(is_labelled[:, None], 0)
            return None, None, None, whole, None
        with torch.autocast(targets.device.type, enabled=False):
            return *work.backward(ctx.next_functions[1][0], of_loss, of_entropy), None, None


def _whole_gradient(logits: Tensor, targets: Tensor, of_loss: Tensor, of_entropy: Tensor | None) -> Tensor:
    """Autograd can differentiate this again."""
    logs = functional.log_softmax(logits, 1, dtype=torch.float32)
    probabilities = logs.exp()
    gradient = (probabilities * of_loss[:, None]).scatter_add(1, targets[:, None], -of_loss[:, None])
    if of_entropy is None:
        return gradient
    return gradient - of_entropy[:, None] * probabilities * (logs - (probabilities * logs).sum(1, keepdim=True))


class _Work:
    """On a CPU, it leaves the unlabelled tokens out. A GPU would have to be waited for to learn their number."""

    def __init__(self, lazy: Lazy, hidden: Tensor, targets: Tensor, is_labelled: Tensor, needs: Any) -> None:
        operands, self._count = lazy.operands, len(targets)
        self._layer, self._needs, self._weight_dtype = operands.layer, needs, operands.weight.dtype
        self._places = is_labelled.nonzero()[:, 0] if targets.is_cpu else None
        self._is_labelled, backend = self._packed(is_labelled), backend_on(operands.deferral.backend, hidden.device)
        hidden, targets = self._packed(hidden).to(operands.dtype), self._packed(targets)
        self._chunks = Chunks(backend, hidden, *operands.matrix_and_bias(), targets, lazy.curve)
        self._ready: tuple[Tensor | None, ChunkSum | None, ChunkSum | None] | None = None

    def forward(self, is_summed: bool) -> Tensor:
        """A whole gradient costs as much as the logits, so it is not taken on a guess, nor if its chunk can be kept."""
        chunks, weights, of_weight = self._chunks, self._is_labelled, None
        if self._needs[1] and self._layer and (expected := self._layer.expected_columns()):
            of_weight = ChunkSum(len(chunks.matrix), chunks.hidden, weights, *expected)
        elif self._needs[1] and not self._layer and is_summed and not chunks.are_one:
            of_weight = ChunkSum(len(chunks.matrix), chunks.hidden, weights)
        self._ready = self._one_pass(chunks, of_weight, self._bias_sum(weights))
        if not self._needs[1] or (of_weight and is_summed):
            chunks.kept = None
        assert chunks.summary is not None
        return self._spread(chunks.summary)

    def backward(self, accumulator: Any, of_loss: Tensor, of_entropy: Tensor | None) -> list[Tensor | None]:
        """The gradients of the hidden states, the weight and the bias."""
        chunks, ready, self._ready = self._chunks, self._ready, None
        weights = self._packed(of_loss).where(self._is_labelled, 0)
        if of_entropy is not None:
            others = self._packed(of_entropy).where(self._is_labelled, 0)
            sizes = weights.abs() + others.abs()
            shares = (weights / sizes).where(sizes != 0, 0), (others / sizes).where(sizes != 0, 0)
            chunks, weights, ready = replace(chunks, kept=None, shares=shares), sizes, None
        weights = weights if chunks.unit == 1 else weights * chunks.unit
        of_hidden, of_weight, of_bias = ready or self._one_pass(chunks, None, self._bias_sum(weights))
        if ready and (sums := [each for each in (of_weight, of_bias) if each]):
            if (factor := self._common_factor(weights, is_known=of_loss.stride(0) == 0)) is None:
                of_weight, (_, _, of_bias) = None, self._one_pass(chunks, None, self._bias_sum(weights), False)
            else:
                for each in sums:
                    each.total *= factor
        grads = [None if of_hidden is None else self._spread(of_hidden * weights[:, None]), None]
        if self._needs[1]:
            gradient = HeadGradient(chunks, weights, of_weight)
            layer = self._layer
            grads[1] = layer.hand_over(accumulator, gradient) if layer else gradient.whole(self._weight_dtype)
        return [*grads, of_bias.total[:, 0] if of_bias else None]

    def _one_pass(
        self, chunks: Chunks, of_weight: ChunkSum | None, of_bias: ChunkSum | None, with_hidden: bool = True
    ) -> tuple[Tensor | None, ChunkSum | None, ChunkSum | None]:
        of_hidden = chunks.hidden.new_empty(chunks.hidden.shape) if with_hidden and self._needs[0] else None
        for tokens, chunk in chunks.each() if with_hidden or of_bias else ():
            if of_hidden is not None:
                torch.mm(chunk, chunks.matrix, out=of_hidden[tokens])
            for total in filter(None, (of_weight, of_bias)):
                total.add(tokens, chunk)
        return of_hidden, of_weight, of_bias

    def _bias_sum(self, weights: Tensor) -> ChunkSum | None:
        if not self._needs[2]:
            return None
        return ChunkSum(len(self._chunks.matrix), weights.new_ones(len(weights), 1), weights)

    def _common_factor(self, weights: Tensor, is_known: bool) -> Tensor | None:
        """The weight of every labelled token, if they have one. Unless that is known, this waits for the device."""
        if not len(weights):
            return None
        factor = weights.take(self._is_labelled.view(torch.uint8).argmax())
        return factor if is_known or torch.equal(weights, factor * self._is_labelled) else None

    def _packed(self, tensor: Tensor) -> Tensor:
        return tensor if self._places is None else tensor[self._places]

    def _spread(self, packed: Tensor) -> Tensor:
        if self._places is None:
            return packed
        return packed.new_zeros(self._count, packed.shape[1]).index_copy_(0, self._places, packed)
