"""One projected weight in the backward pass: it sums its gradients in `.grad`, and asks for new bases when due."""

import logging
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from altopt import _compat
from altopt.kernels.precision import full_precision
from altopt.low_rank.exchange import close_all, mean_over, open_all
from altopt.low_rank.factors import Gradient, Placed, Product, Sum, Whole, projected
from altopt.low_rank.geometry import BASIS_KEYS, Bases, Geometry, geometry_in
from altopt.low_rank.gradient import LowRankGradient, Projection, as_plain, layers_tile, projection_of, standing_for
from altopt.low_rank.replicas import Replicas
from altopt.low_rank.schedule import is_due
from altopt.low_rank.search import Due, bases_in_backward
from altopt.low_rank.tiling import Tiling, data_groups_of, tiling_in
from altopt.optim.backward_pass import call_when_backward_ends
from altopt.optim.capture import refuse_graph_capture
from altopt.optim.optimizer import RuleOptimizer
from altopt.optim.shards import is_dtensor, local, own_shape, split_like
from altopt.optim.slots import Group, Slot

_log = logging.getLogger("altopt.low_rank")
Owners = Sequence[tuple[nn.Module, str]]
"""The modules that have a weight, with its name in each."""


class ProjectedWeight:
    def __init__(self, optimizer: RuleOptimizer, slot: Slot, replicas: Replicas, owners: Owners) -> None:
        self._optimizer, self._location, self._name = optimizer, slot.location, slot.name
        self._replicas, self._reference, self._has_logged = replicas, weakref.ref(self), False
        self.owners, self.is_tied = [(weakref.ref(module), name) for module, name in owners], len(owners) > 1
        self.expects_factors = False
        """Whether a layer means to hand over thin factors, so that a whole gradient is worth a word in the log."""
        self._held: Callable[[], _HeldUses | None] = lambda: None
        self._hooks: dict[Tensor, Any] = {}
        self._checked: tuple[Geometry | None, torch.device | None, Bases] = None, None, {}
        """The bases that were last checked, and what they fit. A steady step only sees that they still stand."""
        self.near: Bases | None = None
        self.near_source: Bases = {}
        self.partial: Tensor | None = None
        """While a split weight is open: the bases of its layer's tile, this process's own, and the tile's sum."""
        self._has_kept_a_gradient, self.number = False, 0
        """The number is its place among the weights that the processes agree on."""
        self._bind(slot.param)

    @property
    def backend_choice(self) -> str:
        return self._optimizer.backend_choice

    def _bind(self, param: Any) -> None:
        self.param, self.is_sharded = param, is_dtensor(param)
        self.data_groups = data_groups_of(param, [owner() for owner, _ in self.owners])
        self._tiling = tiling_in(self.geometry, param, self._name, self.data_groups)
        self.is_split = self._tiling.is_split
        if not self.data_groups:
            self.watch(param)

    def follow_sharding(self) -> bool:
        """Take the DTensor that Accelerate has put in this weight's place in the optimizer. Returns whether it has."""
        new, old = self._at_location(), self.param
        if is_new := new is not old and is_dtensor(new) and not self.data_groups and new.shape == old.shape:
            self.unwatch()
            self._bind(new)
        return is_new

    def is_lent_as(self, tensor: Tensor) -> bool:
        """Whether a layer's `tensor` is this weight. FSDP2 lends a gathered one; `functional_call`'s is not ours."""
        return isinstance(tensor, nn.Parameter) if self.data_groups else tensor is self.param

    def watch_what_is_lent(self) -> None:
        for owner, name in self.owners if self.data_groups else ():
            if isinstance(tensor := getattr(owner(), name), nn.Parameter) and tensor is not self.param:
                if len(getattr(tensor, "placements", ())) + len(self.data_groups) != len(self.param.placements):
                    raise ValueError(
                        f"FSDP2 lends {self._name} as a DTensor on its own axes, as under dp_mesh_dims, which "
                        "low_rank_backward cannot follow; give it a mesh of its own, or pass low_rank_backward=False"
                    )
                self.watch(tensor)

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
    def tiling(self) -> Tiling:
        """Its tile is what the layer sees."""
        return self._tiling_for(self.geometry)

    @property
    def needs_basis(self) -> bool:
        """It is the same on every process."""
        state = self._state()
        return self.param.requires_grad and _lacks_basis(state, self.group, self._running_sum(state))

    @property
    def is_open(self) -> bool:
        return self.near is not None and all(map(operator.is_, self.near_source.values(), self.own_bases().values()))

    def own_bases(self) -> Bases:
        """This process's rows of the bases that project the present sum."""
        running = self._running_sum(state := self._state())
        return running.bases if running else self._present_bases(state, self.geometry)

    def expected_bases(self) -> Bases | None:
        """The bases that would project a gradient now, or None if it would bring new ones. This is only a forecast."""
        return None if self.needs_basis else self.near if self.is_split else self.own_bases()

    def receive(self, gradient: Gradient) -> None:
        """Add one use's gradient of the layer's tile. Autograd's recording must be off."""
        if _compat.any_autocast_is_on() and torch.is_autocast_enabled(self.device.type):
            with torch.autocast(self.device.type, enabled=False):
                return self.receive(gradient)
        refuse_graph_capture()
        self._replicas.join_pass()
        self._take(gradient)
        if self._replicas.is_shared and not _compat.backward_is_running() and (self.is_split or self.wishes()):
            self._replicas.settle([self])
        return None

    def was_used(self, is_dormant: bool) -> bool:
        """Whether this process has a gradient that the others must hear of. A split weight says so only once."""
        was_used, self._has_kept_a_gradient = self._has_kept_a_gradient or self.partial is not None, False
        return was_used if self.is_split or is_dormant else projection_of(self.param.grad) is not None

    def wishes(self) -> list[bool]:
        """What else the processes must hear from each other, so that `grant` is told whether any has wished it."""
        return []

    def grant(self, wishes: list[bool]) -> None:
        """Every process must call."""

    def wake(self) -> None:
        """Find a basis for the gradient that has waited while the weight was dormant. Every process must call."""
        unprojected = self.running_sum().unprojected  # Now all have a sum, and so the same to exchange.
        self.renew(None if unprojected is None else Whole(unprojected))

    @_compat.never_traced
    @torch.no_grad()
    def release_uses(self) -> None:
        """Take in the uses that a tied weight has held back."""
        if uses := self._take_held():
            with torch.autocast(self.device.type, enabled=False):
                self._ask_for_basis(Sum(uses))

    def _take(self, gradient: Gradient) -> None:
        state, group = self._state(), self.group
        if not _lacks_basis(state, group, running := self._running_sum(state)):
            if running or self.is_split:
                self._add(gradient)
            else:  # This is the usual case, so it looks nothing up twice.
                bases = self._present_bases(state, geometry := self._geometry_in(group))
                self._begin(projected(gradient, bases), state, bases, geometry)
        elif self.is_tied and _compat.backward_is_running():
            self._hold(gradient)
        else:
            self._ask_for_basis(gradient)

    def _add(self, gradient: Gradient, without: Sequence[int] = ()) -> None:
        """Add it within the present bases, but for these experts of a stack."""
        if self.is_split and self.near is None:
            open_all([self])
        running = self._running_sum(state := self._state())
        bases = self.near or (running.bases if running else self._present_bases(state, self.geometry))
        values = projected(gradient, bases)
        for expert in without:
            values[expert].zero_()
        if self.is_split:
            self.partial = values if self.partial is None else self.partial.add_(values)
        elif running:
            running.values += values
        else:
            self._begin(values, state, bases)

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
            self._has_kept_a_gradient = True

    def add_own_part(self, matrix: Tensor) -> None:
        """Add a tensor of the local gradient's shape. If the weight is sharded, every process must call."""
        self.receive_whole(split_like(self.param, matrix, self.param.shape) if self.is_sharded else matrix)

    def add_to_sum(self, values: Tensor) -> None:
        """Add this process's rows of a projection, which may be kept."""
        if running := self._running_sum(state := self._state()):
            running.values += values
        else:
            self._begin(values, state, self._present_bases(state, self.geometry))

    def running_sum(self) -> Projection:
        """This step's sum, begun at zero if there is none."""
        if running := self._running_sum(state := self._state()):
            return running
        return self._begin(self._zeros(self.geometry.rank), state, self._present_bases(state, self.geometry))

    @_compat.never_traced
    @torch.no_grad()
    def renew(self, gradient: Gradient | None) -> None:
        """Find bases for the mean of all processes' gradients, and begin a sum with them. Every process must call."""
        if self.near is not None:
            self.add_to_sum(*close_all([self], self._replicas.groups))
        state, tiling, home = self._state(), self.tiling, self.param.device
        previous = self._present_bases(state, tiling.geometry)
        near = tiling.whole_bases({left: basis.to(self.device) for left, basis in previous.items()})
        terms, running = [*self._take_held(), *([] if gradient is None else [gradient])], self._running_sum(state)
        earlier = running if running and running.is_renewed else None
        place = tiling.basis(True).tile, tiling.basis(False).tile
        with full_precision(self.device):
            if earlier:  # Its bases came from too few tokens, so they hold all of its gradient, which counts again.
                whole, earlier.step = earlier.gathered(), None
                factors = zip(Product.in_subspace(whole.values, whole.bases), place, strict=True)
                terms.append(Product(*(factor[:, own].to(self.device) for factor, own in factors)))
            own = Sum(terms) if len(terms) > 1 else next(iter(terms), self._nothing())
            placed = Placed(own, place, tiling.geometry[1:3]) if tiling.tile_groups else own
            due, mean = Due(self._slot(), state, placed, near), mean_over(self._replicas.groups, tiling.tile_groups)
            due, found, directions, pending = bases_in_backward(self.backend_choice, due, mean)
            bases = {left: basis.to(home) for left, basis in tiling.own_bases(found).items()} if found else previous
            if self.is_split:
                projection = self._begin(self._zeros(next(iter(bases.values())).shape[1]), state, bases)
                self.near, self.near_source = tiling.tile_bases(found or near), bases
                self._add(own if tiling.tile_groups else due.gradient)
            else:
                projection = self._begin(projected(due.gradient, bases), state, bases)
        projection.is_renewed = found is not None
        projection.pending = pending and pending._replace(previous=previous[tiling.geometry.sides[0]])
        projection.undetermined = max(0, tiling.geometry.rank - directions)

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
            own = running.matrix().to(self.param.dtype).view(local(self.param).shape)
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

    def _slot(self) -> Slot:
        return Slot(self.param, None, self.group, *self._location)

    def _nothing(self) -> Gradient:
        sides = self.tiling.tile_shape
        return Product(*(torch.empty(0, side, dtype=torch.float32, device=self.device) for side in sides))

    def _zeros(self, columns: int) -> Tensor:
        """This process's rows of a projection."""
        shape = own_shape(self.tiling.thin.cut, (*self.geometry.projected_shape[:-1], columns))
        return torch.zeros(shape, dtype=torch.float32, device=self.param.device)

    def _tiling_for(self, geometry: Geometry) -> Tiling:
        return self._tiling if self._tiling.geometry is geometry else self._tiling._replace(geometry=geometry)

    def _geometry_in(self, group: Group) -> Geometry:
        if (geometry := geometry_in(group, self.param)) is None:
            raise ValueError(f"the projection options of {self._name} changed while low_rank_backward was on")
        return geometry

    def _present_bases(self, state: Mapping[str, Any], geometry: Geometry) -> Bases:
        """This process's rows of the state's bases. They are zeros before the first refresh."""
        (known_geometry, known_device, bases), device = self._checked, self.param.device
        if geometry is known_geometry and device == known_device:
            for left, basis in bases.items():
                if state.get(BASIS_KEYS[left]) is not basis:
                    break
            else:
                return bases
        bases = {}
        for left in geometry.sides:
            shape = own_shape(self._tiling_for(geometry).basis(left).cut, geometry.basis_shape(left))
            if (kept := state.get(BASIS_KEYS[left])) is None:
                kept = torch.zeros(shape, dtype=torch.float32, device=device)
            if local(kept).shape != shape:
                raise ValueError(
                    f"{self._name} was resized, or its rank changed, after its first step. Resize embeddings before "
                    "training, or delete the weight's entry in optimizer.state to start it afresh"
                )
            bases[left] = local(kept).to(device, torch.float32)
        self._checked = geometry, device, bases
        return bases

    def _begin(
        self, values: Tensor, state: Mapping[str, Any], bases: Bases, geometry: Geometry | None = None
    ) -> Projection:
        """Start a sum. It takes in what is left in `.grad`."""
        param, tiling, step = self.param, self._tiling_for(geometry or self.geometry), int(state.get("step", 0))
        if (left_over := param.grad) is not None:
            earlier = projection_of(left_over)
            if not earlier or earlier.step is not None:
                matrix = as_plain(left_over)
                matrix = split_like(param, matrix, param.shape).full_tensor() if self.is_split else matrix
                whole = projected(Whole(tiling.geometry.matrices(matrix)), tiling.whole_bases(bases))
                values += whole[tiling.thin.own]
            if earlier:  # Autograd, or the user, may hold that tensor.
                Projection.__init__(earlier, self._reference, tiling, values, bases, False, step)
                return earlier
        projection = Projection(self._reference, tiling, values, bases, False, step)
        if self.is_sharded:
            param.grad = _compat.placed_like(param, standing_for(projection, local(param)))
        else:
            param.grad = standing_for(projection, param)
        return projection

    @_compat.never_traced
    @torch.no_grad()
    def receive_whole(self, matrix: Tensor) -> None:
        if self.expects_factors and not self._has_logged and _compat.backward_is_running():
            self._has_logged = True
            _log.warning(
                "%s has a hook or a use that cannot be intercepted, so its whole gradient is formed, then projected",
                self._name,
            )
        self.receive(Whole(self.geometry.matrices(layers_tile(matrix, self.param, len(self.data_groups)))))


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
    if (grad := tensor.grad) is not None and type(local(grad)) is not LowRankGradient and (weight := reference()):
        tensor.grad = None
        weight.receive_whole(grad)
