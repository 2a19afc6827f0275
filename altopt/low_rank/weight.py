"""One projected weight: summing its gradients in `.grad`, and finding its next basis."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from altopt import _compat
from altopt.galore import refresh, subspace
from altopt.galore.geometry import BASIS_KEYS, projected_geometry
from altopt.galore.low_rank_gradient import LowRankGradient, Projection, projection_of
from altopt.galore.optimizer import GaLore
from altopt.kernels.backends import select_backend
from altopt.kernels.precision import full_precision
from altopt.low_rank.factors import Gradient, Product, Whole, projected
from altopt.low_rank.replicas import Replicas
from altopt.optim.capture import refuse_graph_capture
from altopt.optim.shards import is_dtensor, shard_of, split_like
from altopt.optim.slots import Slot

_log = logging.getLogger("altopt.low_rank")


def is_vocabulary(weight: Tensor) -> bool:
    """Whether it is so tall and large that its gradient is not formed even for a refresh."""
    return len(weight) >= 8 * weight.shape[1] and weight.numel() >= 1 << 22


class LowRankWeight:
    def __init__(self, optimizer: GaLore, slot: Slot, replicas: Replicas) -> None:
        self.param, self.is_sharded, self.geometry = slot.param, is_dtensor(slot.param), projected_geometry(slot)
        self._optimizer, self._location, self._replicas = optimizer, slot.location, replicas
        self._has_logged = False

    @property
    def slot(self) -> Slot:
        return self._location.slot(self._optimizer.param_groups)

    @property
    def _state(self) -> Mapping[str, Any]:
        return self._optimizer.state.get(self.param, {})

    @property
    def needs_basis(self) -> bool:
        """It is the same on every process."""
        due = refresh.is_due(self._state, self.slot.group)
        return due and not ((running := self._running_sum()) and running.is_renewed)

    @torch.no_grad()
    def receive(self, gradient: Gradient) -> None:
        refuse_graph_capture()
        self._replicas.join_pass()
        with torch.autocast(self.param.device.type, enabled=False):
            if self.needs_basis:
                self._replicas.wait_for_turn(self)
                self.renew(gradient)
            elif running := self._running_sum():
                running.values += projected(gradient, running.bases)
            else:
                bases = self._present_bases()
                self._begin(projected(gradient, bases), bases, is_renewed=False)

    def receive_whole(self, matrix: Any) -> None:
        if not self._has_logged and _compat.backward_is_running():
            self._has_logged = True
            _log.warning(
                "%s has a hook or a use that cannot be intercepted, so its whole gradient is formed, then projected",
                self.slot.name,
            )
        self.receive(_whole(matrix))

    def running_sum(self) -> Projection:
        """This step's, begun at zero if there is none."""
        if not (running := self._running_sum()):
            zeros = torch.zeros(self.geometry.moment_shape, dtype=torch.float32, device=self.param.device)
            running = self._begin(zeros, self._present_bases(), is_renewed=False)
        return running

    @torch.no_grad()
    def renew(self, gradient: Gradient) -> None:
        """Find bases for the mean of all processes' gradients, and begin a sum with it. All of them must call."""
        slot, previous, (height, width) = self.slot, self._present_bases(), self.param.shape
        batch, seeds = {left: basis[None] for left, basis in previous.items()}, [refresh.seed_of(slot, self._state)]
        method = slot.group["refresh"]
        with full_precision(self.param.device):
            if method == "auto" and (is_vocabulary(self.param) or self._is_cheaper_unformed(gradient)):
                is_wide = height < width
                tall = Product(*reversed(gradient)) if is_wide and isinstance(gradient, Product) else gradient
                unformed = _Unformed(tall, (1, max(height, width), min(height, width)), self._replicas)
                found, [usable] = subspace.fast_bases(unformed, batch, seeds, is_transposed=is_wide)
            else:
                gradient = Whole(self._replicas.mean(gradient.rows(slice(None))))
                backend = select_backend(self._optimizer._backend_choice, self.param.device)
                found, [usable] = refresh.new_bases(backend, gradient.matrix[None], batch, method, seeds)
            bases = {left: basis[0].contiguous() for left, basis in found.items()} if usable else previous
            self._begin(projected(gradient, bases), bases, is_renewed=usable)

    def give_back(self) -> None:
        """Leave an ordinary gradient. One that has been stepped is dropped, since all of them might not fit."""
        if running := self._running_sum():
            whole, shard = running.whole().to(self.param.dtype), shard_of(self.param)
            own = whole[shard.rows(len(whole))].clone() if shard else whole
            self.param.grad = split_like(self.param, own, whole.shape) if self.is_sharded else own
        elif projection_of(self.param.grad):
            self.param.grad = None

    def _is_cheaper_unformed(self, gradient: Gradient) -> bool:
        """As it is for few tokens. Processes must choose alike, and each knows only its own count."""
        if not isinstance(gradient, Product) or gradient.down.dtype is not torch.float32 or self._replicas.are_many:
            return False
        (height, width), tokens = self.param.shape, len(gradient.down)
        columns = subspace.columns_multiplied(min(height, width), self.geometry.rank, self.param.device)
        return 0 < columns * tokens * (height + width) < height * width * (tokens + columns)

    def _running_sum(self) -> Projection | None:
        projection = projection_of(self.param.grad)
        return projection if projection and projection.step == self._state.get("step", 0) else None

    def _present_bases(self) -> dict[bool, Tensor]:
        """Zeros before the first refresh."""
        geometry, device = self.geometry, self.param.device
        if all(BASIS_KEYS[left] in self._state for left in geometry.sides):
            bases = refresh.whole_bases(self.slot, self._state)
            return {left: basis.to(device, torch.float32) for left, basis in bases.items()}
        sides = {left: geometry.height if left else geometry.width for left in geometry.sides}
        return {
            left: torch.zeros(side, geometry.rank, dtype=torch.float32, device=device) for left, side in sides.items()
        }

    def _begin(self, values: Tensor, bases: dict[bool, Tensor], *, is_renewed: bool) -> Projection:
        """Start a sum. It takes in what the user has left in `.grad`."""
        left_over, state = self.param.grad, self._state
        earlier = projection_of(left_over)
        if left_over is not None and not (earlier and earlier.step is None):
            values += projected(_whole(left_over), bases)
        origin, step = [state.get(BASIS_KEYS[left]) for left in bases], int(state.get("step", 0))
        new = Projection(self.param, self.geometry, values, bases, is_renewed, origin, step, self.receive_whole)
        if earlier:  # Autograd, or the user, may hold that tensor.
            vars(earlier).update(vars(new))
            return earlier
        self.param.grad = LowRankGradient(new)
        return new


def _whole(matrix: Any) -> Whole:
    if isinstance(matrix, LowRankGradient):
        return Whole(matrix.content.whole() if isinstance(matrix.content, Projection) else matrix.content)
    return Whole(matrix.full_tensor() if is_dtensor(matrix) else matrix.to_dense())


class _Unformed(NamedTuple):
    """The mean of all processes' gradients, as a batch of one for `subspace`."""

    gradient: Gradient
    shape: tuple[int, int, int]
    replicas: Replicas

    def largest(self) -> Tensor:
        return self.replicas.mean(self.gradient.largest().view(1))

    def times(self, columns: Tensor, transposed: bool = False) -> Tensor:
        return self.replicas.mean(self.gradient.times(columns[0], transposed, exactly=True))[None]

    def slabs(self, rows: int) -> Iterator[Tensor]:
        for top in range(0, self.shape[1], rows):
            yield self.replicas.mean(self.gradient.rows(slice(top, top + rows)))[None]
