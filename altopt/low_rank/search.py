"""Finding new bases for gradients, whether the backward pass asks or the step does. Nothing here writes the state."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from altopt.kernels.backends import select_backend
from altopt.kernels.plan import batches
from altopt.kernels.precision import full_precision
from altopt.kernels.random import refresh_seed
from altopt.low_rank import subspace
from altopt.low_rank.factors import Gradient, Lookup, Product, Whole
from altopt.low_rank.geometry import Bases, projected_geometry
from altopt.low_rank.gradient import Pending, Projection
from altopt.optim.slots import Slot

_BATCH_VALUES = 1 << 25  # A batch is a copy.
_UNFORESEEN_ENERGY = 1e-3
Mean = Callable[[Tensor], Tensor]
"""Averages a tensor over the processes, and may overwrite it."""


class Due(NamedTuple):
    """One matrix that needs bases."""

    slot: Slot
    state: Mapping[str, Any]
    gradient: Gradient
    previous: Bases
    """Whole, on the gradient's device. They are zeros before the first refresh."""
    expert: int = 0

    @property
    def seed(self) -> int:
        return refresh_seed(self.slot.position, int(self.state.get("step", 0)) + 1, self.expert)

    @property
    def device(self) -> torch.device:
        return next(iter(self.previous.values())).device


class Renewal(NamedTuple):
    due: Due
    """If its gradient had to be formed, it has that whole gradient."""
    bases: Bases | None
    """They are None if the gradient is known to be all zero, or not finite."""
    directions: int
    """How many directions the gradient is known, or taken, to have."""
    pending: Pending | None = None
    """It is set if the bases have more columns than the rank, among which `choose_bases` must still choose."""


def new_bases(backend: str, matrices: Sequence[Due], mean: Mean | None = None) -> Iterator[Renewal]:
    """The order may change. With `mean`, they are those of the processes' mean gradient, and all must ask."""
    alike: dict[Any, list[Due]] = {}
    for due in (_formed_if_better(due, mean) for due in matrices):
        key = due.device, due.slot.group["refresh"], projected_geometry(due.slot)[1:]
        alike.setdefault((*key, id(due) * _stays_unformed(due, mean)), []).append(due)
    sketched: list[tuple[_Batch, subspace.Sketch]] = []
    for (device, method, (height, width, *_), _), dues in alike.items():
        is_free = subspace.reading_is_free(device)
        for part in batches(dues, [height * width] * len(dues), 0 if is_free else _BATCH_VALUES):
            batch = _Batch(part, backend, mean)
            if method == "svd":
                yield from batch.exactly()
                continue
            sketched.append((batch, batch.sketch()))
            if is_free or sum(sketch.grams.numel() for _, sketch in sketched) > _BATCH_VALUES:
                yield from _finish(sketched)
    yield from _finish(sketched)


def bases_in_backward(backend: str, due: Due, mean: Mean | None) -> Renewal:
    """As `new_bases`, but under the default options a GPU leaves all that the host must read to the step."""
    (_, height, width, rank, sides), device = projected_geometry(due.slot), due.device
    if subspace.reading_is_free(device) or sides != (height < width,) or due.slot.group["refresh"] == "svd":
        return next(new_bases(backend, [due], mean))
    previous = due.previous[sides[0]]
    if not subspace.iterates(len(previous), rank):
        whole_space = torch.eye(len(previous), dtype=torch.float32, device=device)
        return Renewal(due, {sides[0]: whole_space}, rank, Pending(previous, None))
    # Only the count of tokens is known here, and other processes do not know even that.
    tokens = len(due.gradient[0]) if isinstance(due.gradient, Product | Lookup) and not mean else rank
    batch = _Batch([due := _formed_if_better(due, mean)], backend, mean)
    with full_precision(device):
        span, gram = subspace.unchecked_span(batch.tall(), previous, due.seed)
    return Renewal(due, {sides[0]: span}, tokens, Pending(previous, gram))


def choose_bases(projections: Sequence[Projection]) -> None:
    """Choose among each projection's columns by the whole step's gradient. The host waits once for all of them."""
    alike: dict[Any, list[Projection]] = {}
    for each in projections:
        if each.tiling.is_split:  # Only one at a time is whole, so the host waits for each of these.
            choose_bases([whole := each.gathered()])
            each.take_own(whole)
            continue
        alike.setdefault((each.values.device, each.geometry), []).append(each)
    parts = [
        part
        for same in alike.values()
        for part in batches(same, [same[0].values.numel()] * len(same), _BATCH_VALUES // 8)
    ]
    for part, spectrum in zip(parts, subspace.solved([_grams_of(part) for part in parts]), strict=True):
        (*_, rank, (left,)), device = part[0].geometry, part[0].values.device
        own = subspace.Spectrum(spectrum.energies[0], spectrum.vectors[0])
        previous = [each.pending.previous.to(device) for each in part if each.pending]
        with full_precision(device):
            bases = torch.stack([each.bases[left] for each in part]) @ (choice := own.top(rank, device))
            signs = subspace.signs(bases, torch.stack(previous))
            for at, (each, basis, turn) in enumerate(zip(part, bases.mul_(signs), choice * signs, strict=True)):
                _choose_one(each, basis, turn, previous[at], spectrum.energies[:, at])


def _grams_of(part: list[Projection]) -> Tensor:
    """Those of the projections and, if their spans were searched for, those of the searches."""
    values = torch.stack([each.values for each in part]) if len(part) > 1 else part[0].values[None]
    sources = [each.pending.gram.to(values.device) for each in part if each.pending and each.pending.gram is not None]
    with full_precision(values.device):
        return torch.stack([subspace.gram_of(values), *([torch.stack(sources)] if sources else [])])


def _choose_one(projection: Projection, basis: Tensor, turn: Tensor, previous: Tensor, energies: Tensor) -> None:
    (*_, rank, (left,)), (total, *source) = projection.geometry, energies
    # A search's columns have passed through the gradient twice, so their energies are the squares of its own.
    known = int((source[0] > 1e-14 * source[0][0]).sum()) if source else rank
    projection.is_renewed = bool(known and total[0] > 0)
    projection.is_ill_founded = known < rank and bool(total[known:].sum() > _UNFORESEEN_ENERGY * total.sum())
    if not projection.is_renewed:
        basis, turn = previous, projection.bases[left].mT @ previous
    projection.bases, projection.values, projection.pending = {left: basis}, projection.values @ turn, None


class _Batch(NamedTuple):
    """Matrices of one shape, or one that is never formed. It keeps no copy of them."""

    dues: list[Due]
    backend: str
    mean: Mean | None

    def tall(self) -> subspace.Tall:
        first, (_, height, width, *_) = self.dues[0], projected_geometry(self.dues[0].slot)
        if not _stays_unformed(first, self.mean):
            return subspace.Dense(select_backend(self.backend, first.device), self._stacked(), height < width)
        gradient = first.gradient
        gradient = Product(*reversed(gradient)) if height < width and isinstance(gradient, Product) else gradient
        return _Unformed(gradient, (1, max(height, width), min(height, width)), self.mean or (lambda tensor: tensor))

    def previous(self) -> Bases:
        return {left: torch.stack([due.previous[left] for due in self.dues]) for left in self.dues[0].previous}

    def sketch(self) -> subspace.Sketch:
        tall, previous, short = self.tall(), self.previous(), self._short_side
        with full_precision(self.dues[0].device):
            if short not in previous:
                image = tall.times(previous[not short], transposed=True)
                image = image.div_(image.abs().amax((1, 2), keepdim=True)).nan_to_num_(0.0, 0.0, 0.0)
                previous[short] = torch.nn.functional.normalize(image, dim=1)
            return subspace.sketch(tall, previous[short], [due.seed for due in self.dues])

    def finish(self, sketch: subspace.Sketch, spectrum: subspace.Spectrum) -> Iterator[Renewal]:
        with full_precision(self.dues[0].device):
            return self._renewals(subspace.bases_from(self.tall, sketch, spectrum, self.previous(), self._short_side))

    def exactly(self) -> Iterator[Renewal]:
        with full_precision(self.dues[0].device):
            return self._renewals(subspace.exact_bases(self._stacked(), projected_geometry(self.dues[0].slot).rank))

    @property
    def _short_side(self) -> bool:
        geometry = projected_geometry(self.dues[0].slot)
        return geometry.height < geometry.width

    def _stacked(self) -> Tensor:
        wholes = [due.gradient.matrix for due in self.dues if isinstance(due.gradient, Whole)]
        return (torch.stack(wholes) if len(wholes) > 1 else wholes[0][None]).float()

    def _renewals(self, found: subspace.Found) -> Iterator[Renewal]:
        for at, (due, directions) in enumerate(zip(self.dues, found.directions, strict=True)):
            bases = {left: found.by_side[left][at].contiguous() for left in due.previous}
            yield Renewal(due, bases if directions else None, directions)


def _finish(sketched: list[tuple[_Batch, subspace.Sketch]]) -> Iterator[Renewal]:
    for (batch, sketch), spectrum in zip(sketched, subspace.solved([each.grams for _, each in sketched]), strict=True):
        yield from batch.finish(sketch, spectrum)
    sketched.clear()


def _stays_unformed(due: Due, mean: Mean | None) -> bool:
    """A vocabulary's gradient is too large to form. For few tokens, the search is cheaper on the two factors."""
    geometry, gradient = projected_geometry(due.slot), due.gradient
    if due.slot.group["refresh"] == "svd" or geometry.is_vocabulary:
        return due.slot.group["refresh"] != "svd"
    if mean or not isinstance(gradient, Product) or gradient.down.dtype is not torch.float32:
        return False
    (_, height, width, rank, _), tokens = geometry, len(gradient.down)
    columns = subspace.columns_multiplied(min(height, width), rank)
    is_cheaper = 0 < columns * tokens * (height + width) < height * width * (tokens + columns)
    return is_cheaper and due.device.type == "cpu"  # A GPU would gain less than its launches cost.


def _formed_if_better(due: Due, mean: Mean | None) -> Due:
    if _stays_unformed(due, mean) or (isinstance(due.gradient, Whole) and not mean):
        return due
    whole = due.gradient.rows(slice(None))
    return due._replace(gradient=Whole(mean(whole) if mean else whole))


class _Unformed(NamedTuple):
    """The mean of all processes' gradients, as a batch of one tall matrix that is never formed."""

    gradient: Gradient
    shape: tuple[int, int, int]
    mean: Mean

    def times(self, columns: Tensor, transposed: bool = False) -> Tensor:
        return self.mean(self.gradient.times(columns[0], transposed, exactly=True))[None]

    def slabs(self, rows: int) -> Iterator[Tensor]:
        for top in range(0, self.shape[1], rows):
            yield self.mean(self.gradient.rows(slice(top, top + rows)))[None]
