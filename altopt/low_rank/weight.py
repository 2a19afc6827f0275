"""One projected weight in the backward pass: it sums its gradients in `.grad`, and asks for new bases when due."""

import logging
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from altopt import _compat
from altopt.kernels.precision import full_precision
from altopt.low_rank.factors import Gradient, Product, Sum, Whole, projected
from altopt.low_rank.geometry import BASIS_KEYS, Bases, Geometry, geometry_in
from altopt.low_rank.gradient import LowRankGradient, Projection, projection_of, standing_for
from altopt.low_rank.refresh import whole_bases
from altopt.low_rank.replicas import Replicas
from altopt.low_rank.schedule import is_due
from altopt.low_rank.search import Due, bases_in_backward
from altopt.optim.backward_pass import call_when_backward_ends
from altopt.optim.capture import refuse_graph_capture
from altopt.optim.optimizer import RuleOptimizer
from altopt.optim.shards import is_dtensor, local, shard_of, split_like
from altopt.optim.slots import Group, Slot

_log = logging.getLogger("altopt.low_rank")


class ProjectedWeight:
    def __init__(self, optimizer: RuleOptimizer, slot: Slot, replicas: Replicas, is_tied: bool) -> None:
        self._optimizer, self._location, self._name = optimizer, slot.location, slot.name
        self._replicas, self._reference, self._has_logged = replicas, weakref.ref(self), False
        self.is_tied = is_tied
        self._held: Callable[[], _HeldUses | None] = lambda: None
        self._hooks: dict[Tensor, Any] = {}
        self._gathered: tuple[Tensor, int, Tensor] | None = None
        """A shard of the left basis, its version, and the whole basis, which is gathered again when they change."""
        self._checked: tuple[Geometry | None, torch.device | None, Bases] = None, None, {}
        """The bases that were last checked, and what they fit. A steady step only sees that they still stand."""
        self._bind(slot.param)

    def _bind(self, param: Any) -> None:
        self.param, self.is_sharded = param, is_dtensor(param)
        self._rows = shard.rows(len(param)) if (shard := shard_of(param)) else None
        if not self.is_sharded:
            self.watch(param)

    def follow_sharding(self) -> bool:
        """Take the DTensor that Accelerate has put in this weight's place in the optimizer. Returns whether it has."""
        new, old = self._at_location(), self.param
        if is_new := new is not old and is_dtensor(new) and not self.is_sharded and new.shape == old.shape:
            self.unwatch()
            self._bind(new)
        return is_new

    @property
    def device(self) -> torch.device:
        """Where the layer computes. Under FSDP2's offload the parameter itself rests on the host."""
        device = self.param.device
        return torch.device(self.param.device_mesh.device_type) if self.is_sharded and device.type == "cpu" else device

    @property
    def group(self) -> Group:
        """The weight's group, which is searched for only if the user has moved it."""
        if self._at_location() is not self.param:
            moved = [slot.location for slot in self._optimizer.slots() if slot.param is self.param]
            if not moved:
                raise RuntimeError(
                    f"{self._name} is no longer one of the optimizer's parameters; "
                    "call prepare or low_rank_backward after sharding the model, or replacing its weights"
                )
            self._location = moved[0]
        return self._optimizer.param_groups[self._location[1]]

    @property
    def geometry(self) -> Geometry:
        return self._geometry_in(self.group)

    @property
    def needs_basis(self) -> bool:
        """It is the same on every process."""
        state = self._state()
        return self.param.requires_grad and _lacks_basis(state, self.group, self._running_sum(state))

    def expected_bases(self) -> Bases | None:
        """The bases that would project a gradient now, or None if it would bring new ones. This is only a forecast."""
        state = self._state()
        if self.needs_basis or (self._rows and True in self.geometry.sides):
            return None
        running = self._running_sum(state)
        return running.bases if running else self._present_bases(state, self.geometry)

    def receive(self, gradient: Gradient) -> None:
        """Add one use's gradient. Autograd's recording must be off."""
        if _compat.any_autocast_is_on() and torch.is_autocast_enabled(self.device.type):
            with torch.autocast(self.device.type, enabled=False):
                return self.receive(gradient)
        refuse_graph_capture()
        self._replicas.join_pass()
        state, group = self._state(), self.group
        running = self._running_sum(state)
        if not _lacks_basis(state, group, running):
            if running:
                running.values += projected(gradient, running.bases)
            else:
                geometry = self._geometry_in(group)
                self._begin(gradient, state, geometry, self._present_bases(state, geometry))
        elif self.is_tied and _compat.backward_is_running():
            self._hold(gradient)
        else:
            self._ask_for_basis(gradient)
        return None

    @_compat.never_traced
    @torch.no_grad()
    def release_uses(self) -> None:
        """Take in the uses that a tied weight has held back."""
        if uses := self._take_held():
            with torch.autocast(self.device.type, enabled=False):
                self._ask_for_basis(Sum(uses))

    def _hold(self, gradient: Gradient) -> None:
        """A tied weight's basis is to count all its uses, so they wait, unformed, for the end of the backward pass."""
        if (held := self._held()) is None:
            self._held = weakref.ref(held := _HeldUses(self._reference))
            call_when_backward_ends(held)
        held.uses.append(gradient)

    def _take_held(self) -> list[Gradient]:
        held, self._held = self._held(), lambda: None
        return [held.uses.pop(0) for _ in list(held.uses)] if held else []

    def _ask_for_basis(self, gradient: Gradient) -> None:
        if self._replicas.wait_for_turn(self):
            self.renew(gradient)
        else:
            running, whole = self.running_sum(), gradient.rows(slice(None))
            running.unprojected = whole if running.unprojected is None else whole.add_(running.unprojected)

    def add_own_rows(self, matrix: Tensor) -> None:
        """Add a matrix of the local gradient's shape. If the weight is sharded, every process must call."""
        self.receive_whole(split_like(self.param, matrix, self.param.shape) if self.is_sharded else matrix)

    def running_sum(self) -> Projection:
        """This step's sum, begun at zero if there is none."""
        state = self._state()
        if running := self._running_sum(state):
            return running
        return self._begin(self._nothing(), state, geometry := self.geometry, self._present_bases(state, geometry))

    @_compat.never_traced
    @torch.no_grad()
    def renew(self, gradient: Gradient | None) -> None:
        """Find bases for the mean of all processes' gradients, and begin a sum with them. Every process must call."""
        state, group, geometry = self._state(), self.group, self.geometry
        previous, slot = self._present_bases(state, geometry), Slot(self.param, None, group, *self._location)
        near = {left: basis.to(self.device) for left, basis in previous.items()}
        terms, running = [*self._take_held(), *([] if gradient is None else [gradient])], self._running_sum(state)
        earlier = running if running and running.is_renewed else None
        with full_precision(self.device):
            if earlier:  # Its bases came from too few tokens, so they hold all of its gradient, which counts again.
                terms.append(Product(*(factor.to(self.device) for factor in earlier.factors())))
            due = Due(slot, state, Sum(terms) if len(terms) > 1 else next(iter(terms), self._nothing()), near)
            due, found, directions, pending = bases_in_backward(
                self._optimizer.backend_choice, due, self._replicas.mean
            )
            bases = {left: basis.to(self.param.device) for left, basis in found.items()} if found else previous
            if earlier:
                earlier.step = None
            projection = self._begin(due.gradient, state, geometry, bases)
        projection.is_renewed, projection.pending = found is not None, pending
        projection.undetermined = max(0, geometry.rank - directions)

    def gather_basis(self) -> None:
        """Bring the whole left basis of a sharded weight up to date. Every process must call, at the same point."""
        state = self._state()
        if self._rows and (own := state.get(BASIS_KEYS[True])) is not None and self.gathered_from(own) is None:
            whole = whole_bases(self._location.slot(self._optimizer.param_groups), state)[True]
            self._gathered = own, _compat.version_of(own), whole

    def gathered_from(self, own: Tensor | None) -> Tensor | None:
        then, version, whole = self._gathered or (None, 0, None)
        return whole if own is not None and own is then and _compat.version_of(own) == version else None

    def watch(self, tensor: Tensor) -> None:
        """Catch the whole gradients that other uses leave in `tensor`, which FSDP2 lends in place of the parameter."""
        if tensor not in self._hooks:
            trains, hook = tensor.requires_grad, partial(_on_accumulated, self._reference)
            self._hooks[tensor] = tensor.requires_grad_().register_post_accumulate_grad_hook(hook)
            tensor.requires_grad_(trains)

    def unwatch(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def give_back(self) -> None:
        """Leave an ordinary gradient. One that has been stepped is dropped, since all of them might not fit."""
        self.unwatch()
        if running := self._running_sum(self._state()):
            own = running.matrix(self._rows).to(self.param.dtype)
            self.param.grad = split_like(self.param, own, self.param.shape) if self.is_sharded else own
        elif projection_of(self.param.grad):
            self.param.grad = None

    def _at_location(self) -> Any:
        groups, (_, number, index) = self._optimizer.param_groups, self._location
        params = groups[number]["params"] if number < len(groups) else ()
        return params[index] if index < len(params) else None

    def _state(self) -> Mapping[str, Any]:
        return self._optimizer.state.get(self.param, {})

    def _running_sum(self, state: Mapping[str, Any]) -> Projection | None:
        projection = projection_of(self.param.grad)
        return projection if projection and projection.step == state.get("step", 0) else None

    def _nothing(self) -> Gradient:
        return Product(*(torch.empty(0, side, dtype=torch.float32, device=self.device) for side in self.param.shape))

    def _geometry_in(self, group: Group) -> Geometry:
        if (geometry := geometry_in(group, self.param)) is None:
            raise ValueError(f"the projection options of {self._name} changed while low_rank_backward was on")
        return geometry

    def _present_bases(self, state: Mapping[str, Any], geometry: Geometry) -> Bases:
        """The state's bases, whole. They are zeros before the first refresh."""
        (known_geometry, known_device, bases), device = self._checked, self.param.device
        if geometry is known_geometry and device == known_device:
            for left, basis in bases.items():
                if state.get(BASIS_KEYS[left]) is not basis:
                    break
            else:
                return bases
        bases = {}
        for left in geometry.sides:
            kept, shape = state.get(BASIS_KEYS[left]), geometry.basis_shape(left)
            if kept is None:
                kept = torch.zeros(shape, dtype=torch.float32, device=device)
            elif left and self._rows:
                self.gather_basis()
                kept = self.gathered_from(kept)
            if kept is None or kept.shape != shape:
                raise ValueError(
                    f"{self._name} was resized, or its rank changed, after its first step. Resize embeddings before "
                    "training, or delete the weight's entry in optimizer.state to start it afresh"
                )
            bases[left] = local(kept).to(device, torch.float32)
        self._checked = geometry, device, bases
        return bases

    def _begin(self, gradient: Gradient, state: Mapping[str, Any], geometry: Geometry, bases: Bases) -> Projection:
        """Start a sum. It takes in what is left in `.grad`."""
        param, values, step = self.param, projected(gradient, bases), int(state.get("step", 0))
        if (left_over := param.grad) is not None:
            earlier = projection_of(left_over)
            if not earlier or earlier.step is not None:
                values += projected(_whole(left_over), bases)
            if earlier:  # Autograd, or the user, may hold that tensor.
                Projection.__init__(earlier, self._reference, geometry, values, bases, False, step, self._rows)
                return earlier
        projection = Projection(self._reference, geometry, values, bases, False, step, self._rows)
        if self.is_sharded:
            param.grad = _compat.placed_like(param, standing_for(projection, local(param)))
        else:
            param.grad = standing_for(projection, param)
        return projection

    @_compat.never_traced
    @torch.no_grad()
    def receive_whole(self, matrix: Tensor) -> None:
        if not self._has_logged and _compat.backward_is_running():
            self._has_logged = True
            _log.warning(
                "%s has a hook or a use that cannot be intercepted, so its whole gradient is formed, then projected",
                self._name,
            )
        self.receive(_whole(matrix))


class _HeldUses:
    """Only the running backward pass holds this, so one that raises leaves nothing behind."""

    def __init__(self, weight: "weakref.ref[ProjectedWeight]") -> None:
        self._weight, self.uses = weight, list[Gradient]()

    def __call__(self) -> None:
        if self.uses and (weight := self._weight()):
            weight.release_uses()


def _lacks_basis(state: Mapping[str, Any], group: Group, running: Projection | None) -> bool:
    return is_due(state, group) and not (running and running.is_renewed and not running.undetermined)


def _on_accumulated(reference: "weakref.ref[ProjectedWeight]", tensor: Tensor) -> None:
    if type(grad := tensor.grad) is not LowRankGradient and grad is not None and (weight := reference()):
        tensor.grad = None
        weight.receive_whole(grad)


def _whole(matrix: Any) -> Whole:
    if projection := projection_of(matrix):
        return Whole(projection.matrix())
    matrix = matrix.full_tensor() if is_dtensor(matrix) else matrix
    return Whole(matrix.matrix() if isinstance(matrix, LowRankGradient) else matrix.to_dense())
