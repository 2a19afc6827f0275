"""The predictors of the loss gradient at a block's output."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from altopt.local.batch import IGNORED, Batch
from altopt.local.pieces import Pieces
from altopt.local.runtime import Runtime
from altopt.optim.options import check_integer

_NORM_MEMORY = 0.9
_TINY = 1e-30


class GradientSynthesizer(nn.Module):
    """Linear–ReLU–Linear of the hidden width. The last layer starts at zero, and so do the predictions."""

    def __init__(self, hidden_size: int, *, input_size: int | None = None) -> None:
        super().__init__()
        input_size = hidden_size if input_size is None else input_size
        check_integer("hidden_size", hidden_size, 1)
        check_integer("input_size", input_size, 1)
        self.first = nn.Linear(input_size, hidden_size)
        self.last = nn.Linear(hidden_size, hidden_size)
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.last(functional.relu(self.first(hidden)))


class Synthesizers(nn.Module):
    """One for each block but the last. They work in units where a target's entries have a mean square of 1."""

    target_norms: Tensor
    """A running mean for each block, which gives a prediction the size of a real gradient again."""

    def __init__(self, kind: str, count: int, width: int, seed: int) -> None:
        super().__init__()
        self.kind = kind
        input_size = 2 * width if kind == "label" else width
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(seed)
            self.synthesizers = nn.ModuleList(GradientSynthesizer(width, input_size=input_size) for _ in range(count))
        self.register_buffer("target_norms", torch.zeros(count))

    def track(self, norms: Tensor) -> None:
        """Take this step's target norms into the running means."""
        known = self.target_norms
        blended = torch.where(known > 0, norms.lerp(known, _NORM_MEMORY), norms)
        known.copy_(torch.where(norms.isfinite() & (norms > 0), blended, known))


class Prediction(NamedTuple):
    grad: Tensor
    """What the block steps on."""
    start: Tensor | None
    """The part of it that is not learned."""
    learned: Tensor
    """The synthesizer's own output with its graph, one row for each token."""


class Synthesis:
    """The synthesizers at work on one batch."""

    def __init__(self, synthesizers: Synthesizers, batch: Batch, pieces: Pieces, runtime: Runtime) -> None:
        self._synthesizers, self._pieces, self._runtime = synthesizers, pieces, runtime
        self._dtype = next((param.dtype for param in synthesizers.parameters()), torch.float32)
        self.cosines: list[Tensor] = []
        self.target_norms: list[Tensor] = []
        labelled = batch.targets != IGNORED
        # A true gradient is zero at padding, and after a row's last label.
        reached = labelled.flip(1).cumsum(1).flip(1) > 0
        self._reached = (reached if batch.mask is None else reached & (batch.mask | labelled)).reshape(-1, 1).float()
        count = self._reached.sum().clamp_(min=1)
        self._mean_weights = self._reached / count
        self._unit_norm = (count * pieces.width).sqrt_()
        self._error_weights = self._mean_weights * (2 / pieces.width)
        self._labels, has_label = batch.targets.clamp(min=0).reshape(-1, 1), labelled.reshape(-1, 1)
        if synthesizers.kind == "label":
            # The true gradient is, in the main, the head's row for the next token.
            rows = functional.embedding(self._labels.flatten(), pieces.head.weight.detach())
            self._next_tokens = _standardised(rows).mul_(has_label)
        elif synthesizers.kind == "head":
            self._loss_weights = has_label / batch.labelled.clamp(min=1)
            self._minus_one = torch.full_like(self._loss_weights, -1.0)

    def predict(self, index: int, output: Tensor) -> Prediction:
        kind, synthesizer, start = self._synthesizers.kind, self._synthesizers.synthesizers[index], None
        rows = output.detach().flatten(0, 1)
        features = direction = _standardised(rows)
        if kind == "label":
            features = torch.cat([direction, self._next_tokens], dim=1)
        elif kind == "head":
            start = self._head_gradient(rows)
            features = start * (self._unit_norm / torch.linalg.vector_norm(start).clamp_(min=_TINY))
        with self._runtime.autocast():
            learned = synthesizer(features.to(self._dtype))
        scales = self._reached * (self._synthesizers.target_norms[index] / self._unit_norm)
        grad = self._without_drift(learned.detach().float(), direction)
        grad = grad.mul_(scales) if start is None else torch.addcmul(start, grad, scales, out=grad)
        return Prediction(grad.view(output.shape), start, learned)

    def fit(self, prediction: Prediction, hidden: Tensor) -> None:
        """Give a synthesizer the gradient of its mean squared error, against what `backward` left at `hidden`."""
        target, predicted = self._runtime.gradient_at(hidden).flatten(0, 1), prediction.grad.flatten()
        norm = torch.linalg.vector_norm(target)
        both_norms = (norm * torch.linalg.vector_norm(predicted)).clamp_(min=_TINY)
        self.cosines.append(torch.dot(predicted, target.flatten()) / both_norms)
        self.target_norms.append(norm)
        wanted = target if prediction.start is None else target - prediction.start
        to_units = torch.where(norm > _TINY, self._unit_norm / norm, 0.0)
        error = torch.addcmul(prediction.learned.detach(), wanted, to_units, value=-1)
        self._runtime.backward(prediction.learned, error.mul_(self._error_weights))

    def _head_gradient(self, rows: Tensor) -> Tensor:
        """The gradient that a block's output would get if the head read it directly."""
        probe = rows.detach().requires_grad_()
        with self._runtime.autocast():
            logits = self._pieces.logits(probe)
        # The cross-entropy's own gradient needs no graph. It is weighted last, or it would underflow fp16.
        at_logits = logits.detach().softmax(1, dtype=torch.float32).scatter_add_(1, self._labels, self._minus_one)
        return torch.autograd.grad(logits, probe, at_logits.to(logits.dtype))[0].float().mul_(self._loss_weights)

    def _without_drift(self, learned: Tensor, direction: Tensor) -> Tensor:
        """Centred over the batch and the channels, and orthogonal to the output.

        A true gradient is close to zero in these directions, so a small steady error there is all that Adam sees. It
        follows the error at full speed, and the activations grow until they drown the tokens.
        """
        grad = learned - (learned * self._mean_weights).sum(0)
        grad -= grad.mean(1, keepdim=True)
        return grad.addcmul_(direction, (grad * direction).sum(1, keepdim=True), value=-1 / grad.shape[1])


def _standardised(rows: Tensor) -> Tensor:
    return functional.layer_norm(rows.float(), rows.shape[1:], eps=1e-12)
