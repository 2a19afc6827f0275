"""The predictors of the loss gradient at a stage's output."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from altopt.local.head import gradient_if_read_directly
from altopt.local.pieces import Pieces, running_statistics_kept, standardised
from altopt.local.runtime import Runtime
from altopt.local.task import IGNORED, Batch, Task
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
    """A synthesizer for each stage but the last. In their units, a target's entries have a mean square of 1."""

    target_norms: Tensor
    """A running mean for each stage, which gives a prediction the size of a real gradient again."""

    def __init__(self, kind: str, blocks: list[int], pieces: Pieces, task: Task, seed: int) -> None:
        """`blocks` has the number of the block that ends each of those stages."""
        super().__init__()
        self.kind, self.blocks = kind, blocks
        widths, extra = [pieces.widths[block] for block in blocks], task.label_width * (kind == "label")
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(seed)
            self.synthesizers = nn.ModuleList(GradientSynthesizer(width, input_size=width + extra) for width in widths)
        self.register_buffer("target_norms", torch.zeros(len(blocks)))

    def track(self, norms: Tensor) -> None:
        """Take this step's target norms into the running means."""
        known = self.target_norms
        blended = torch.where(known > 0, norms.lerp(known, _NORM_MEMORY), norms)
        known.copy_(torch.where(norms.isfinite() & (norms > 0), blended, known))


class _Rows(NamedTuple):
    """An output is read as rows of channels: one for each token, sample, or place in an image. Each has these."""

    reached: Tensor
    """1 where a true gradient can be other than zero."""
    mean_weights: Tensor
    """The weights of the mean for centring. They are zero if there is one row, of which nothing would be left."""
    error_weights: Tensor
    unit_norm: Tensor
    """The norm of all the rows, if their entries have a mean square of 1."""
    label_codes: Tensor | None


class Prediction(NamedTuple):
    grad: Tensor
    """What the stage steps on."""
    block: int
    in_rows: Tensor
    start: Tensor | None
    """The part of those rows that is not learned."""
    learned: Tensor
    """The synthesizer's own output, with its graph."""


class Synthesis:
    """The synthesizers at work on one batch."""

    def __init__(self, synthesizers: Synthesizers, batch: Batch, pieces: Pieces, task: Task, runtime: Runtime) -> None:
        self._synthesizers, self._batch, self._pieces, self._task = synthesizers, batch, pieces, task
        self._runtime = runtime
        self._dtype = next((param.dtype for param in synthesizers.parameters()), torch.float32)
        self._by_shape: dict[torch.Size, _Rows] = {}
        self.cosines: list[Tensor] = []
        self.target_norms: list[Tensor] = []

    def predict(self, index: int, output: Tensor) -> Prediction:
        block, output, start = self._synthesizers.blocks[index], output.detach(), None
        features = direction = standardised(self._rows(block, output))
        about = self._about(direction.shape)
        if about.label_codes is not None:
            features = torch.cat([direction, about.label_codes], dim=1)
        elif self._synthesizers.kind == "head":
            with running_statistics_kept(self._pieces.head):  # They are to be those of the last stage's output.
                direct = gradient_if_read_directly(self._pieces, self._runtime, output, self._batch)
            start = self._rows(block, direct)
            features = start * (about.unit_norm / torch.linalg.vector_norm(start).clamp_(min=_TINY))
        with self._runtime.autocast():
            learned = self._synthesizers.synthesizers[index](features.to(self._dtype))
        scales = about.reached * (self._synthesizers.target_norms[index] / about.unit_norm)
        rows = _without_drift(learned.detach().float(), direction, about.mean_weights)
        rows = rows.mul_(scales) if start is None else torch.addcmul(start, rows, scales, out=rows)
        if self._pieces.as_rows(block, output).is_contiguous() and output.is_contiguous():
            grad = rows.view(output.shape)
        else:
            grad = rows.new_empty(output.shape)
            (places := self._pieces.as_rows(block, grad)).copy_(rows.view(places.shape))
        return Prediction(grad, block, rows, start, learned)

    def fit(self, prediction: Prediction, hidden: Tensor) -> None:
        """Give a synthesizer the gradient of its mean squared error, against what `backward` left at `hidden`."""
        target = self._rows(prediction.block, self._runtime.gradient_at(hidden))
        predicted, about = prediction.in_rows.flatten(), self._about(target.shape)
        norm = torch.linalg.vector_norm(target)
        both_norms = (norm * torch.linalg.vector_norm(predicted)).clamp_(min=_TINY)
        self.cosines.append(torch.dot(predicted, target.flatten()) / both_norms)
        self.target_norms.append(norm)
        wanted = target if prediction.start is None else target - prediction.start
        to_units = torch.where(norm > _TINY, about.unit_norm / norm, 0.0)
        error = torch.addcmul(prediction.learned.detach(), wanted, to_units, value=-1)
        self._runtime.backward(prediction.learned, error.mul_(about.error_weights))

    def _rows(self, block: int, tensor: Tensor) -> Tensor:
        return self._pieces.as_rows(block, tensor).flatten(0, 1)

    def _about(self, shape: torch.Size) -> _Rows:
        if shape not in self._by_shape:
            places, codes = shape[0] // self._batch.targets.numel(), None
            reached = self._task.reached(self._batch).flatten().repeat_interleave(places)[:, None].float()
            weights = reached / (count := reached.sum().clamp_(min=1))
            if self._synthesizers.kind == "label":
                targets = self._batch.targets.flatten().repeat_interleave(places)
                codes = self._task.label_codes(targets.clamp(min=0)).mul_((targets != IGNORED)[:, None])
            unit_norm = (count * shape[1]).sqrt_()
            self._by_shape[shape] = _Rows(reached, weights * (count > 1), weights * (2 / shape[1]), unit_norm, codes)
        return self._by_shape[shape]


def _without_drift(learned: Tensor, direction: Tensor, mean_weights: Tensor) -> Tensor:
    """The prediction, centred over the batch and the channels, and made orthogonal to the output.

    A true gradient is close to zero in these directions, so a small steady error there is all that Adam sees. It
    follows the error at full speed, and the activations grow until they drown the input.
    """
    grad = learned - (learned * mean_weights).sum(0)
    if grad.shape[1] <= 2:  # Nothing would be left.
        return grad
    grad -= grad.mean(1, keepdim=True)
    return grad.addcmul_(direction, (grad * direction).sum(1, keepdim=True), value=-1 / grad.shape[1])
