"""A stack of experts in the backward pass. Each has its own basis, which waits for a gradient of its own.

An expert that waits and is given tokens keeps their factors, until the other processes have learned of it.
So an idle one costs no search and no message, and no other expert's step is a refresh for its sake.
"""

import torch

from altopt import _compat
from altopt.kernels.plan import batches
from altopt.kernels.precision import full_precision
from altopt.low_rank.exchange import open_all
from altopt.low_rank.factors import Gradient, Product, Sum, Whole, by_expert, projected
from altopt.low_rank.gradient import Projection, layers_tile, projection_of
from altopt.low_rank.schedule import is_scheduled
from altopt.low_rank.search import Due, new_bases
from altopt.low_rank.weight import ProjectedWeight

EXPERT_VALUES = 1 << 23
"""A refresh forms the gradients of experts up to this size at once."""


class ProjectedExperts(ProjectedWeight):
    @property
    def needs_basis(self) -> bool:
        """Processes take turns only in a scheduled refresh, where all layers' factors would be too much to keep."""
        state = self._state()
        if not (self.param.requires_grad and is_scheduled(state.get("step", 0), self.group["update_proj_gap"])):
            return False
        return not ((running := self._running_sum(state)) and running.is_renewed)

    def wishes(self) -> list[bool]:
        """For each expert, whether this process has a gradient that waits for its basis; or nothing if none can."""
        running = self._running_sum(state := self._state())
        held = running.held if running else {}
        may_wait = running.waiting if running and running.waiting is not None else state.get("waiting_count", 1)
        may_wait = may_wait or self.needs_basis
        return [expert in held for expert in range(self.geometry.stack[0])] if may_wait else []

    def grant(self, wishes: list[bool]) -> None:
        if experts := [expert for expert, is_wished in enumerate(wishes) if is_wished]:
            self._renew(experts)

    def wake(self) -> None:
        """What it has received waits in `held`."""

    def _take(self, gradient: Gradient) -> None:
        if not self._waiting():
            return self._add(gradient)
        if (assigned := self.param.grad) is not None and not projection_of(assigned):  # It has its own directions.
            self.param.grad = None
            self._take(Whole(layers_tile(assigned, self.param, len(self.data_groups))))
        running, is_in_turn = self.running_sum(), self.needs_basis
        parts, waiting = by_expert(gradient), self._waiting()
        for expert in (held := [expert for expert in parts if expert in waiting]):
            running.held.setdefault(expert, []).append(parts[expert])
        if len(held) < len(parts):
            self._add(gradient, without=held)
        self._has_kept_a_gradient = True
        if self._replicas.mean is None:
            self.grant(self.wishes())
        elif is_in_turn and self._replicas.wait_for_turn(self):
            self.renew(None)
        for expert in running.held.keys() & held:  # A view would keep the whole layer's factors alive.
            running.held[expert][-1] = type(parts[expert])(*map(torch.clone, parts[expert]))
        return None

    @_compat.never_traced
    @torch.no_grad()
    def renew(self, gradient: Gradient | None) -> None:
        assert self._replicas.mean is not None
        wishes = torch.tensor(self.wishes(), dtype=torch.float32, device=self.device)
        self._renew(self._replicas.mean(wishes).nonzero()[:, 0].tolist())
        open_all([self])

    def _waiting(self) -> set[int]:
        """The experts whose next gradient brings a basis. This reads the device only if some have been idle."""
        running = self._running_sum(state := self._state())
        if running and running.waiting is not None:
            return running.waiting
        if is_scheduled(state.get("step", 0), self.group["update_proj_gap"]):
            waiting = set(range(self.geometry.stack[0]))
        else:
            waiting = set(state["waiting"].nonzero()[:, 0].tolist()) if state["waiting_count"] else set()
        if running:
            running.waiting = waiting
        return waiting

    def _renew(self, experts: list[int]) -> None:
        """Find these experts' bases, for the mean of all processes' gradients. Every process must call."""
        running, geometry, mean = self.running_sum(), self.geometry, self._replicas.mean
        waiting, whole = self._waiting(), running.gathered()
        if not running.is_renewed:  # They are the state's, which only the step may change.
            whole.bases = {left: basis.clone() for left, basis in whole.bases.items()}
        sizes = [geometry.height * geometry.width] * len(experts)
        with full_precision(self.device):
            for batch in batches(experts, sizes, EXPERT_VALUES):
                dues = [self._due(expert, running.held.pop(expert, []), whole) for expert in batch]
                for due, found, directions, _ in new_bases(self.backend_choice, dues, mean):
                    values = projected(due.gradient, found or due.previous)
                    whole.values[due.expert] = mean(values) if mean else values
                    for left, basis in (found or {}).items():
                        whole.bases[left][due.expert] = basis
                        running.renewed.add(due.expert)
                    if directions >= geometry.rank:  # Otherwise the step's next micro-batch may bring more.
                        waiting.discard(due.expert)
        running.take_own(whole)
        running.is_renewed, self.near = True, None

    def _due(self, expert: int, terms: list[Gradient], whole: Projection) -> Due:
        bases = {left: basis[expert].to(self.device, copy=True) for left, basis in whole.bases.items()}
        if whole.values[expert].any():  # Bases from too few tokens hold all of the gradient so far.
            terms.append(Product.in_subspace(whole.values[expert].to(self.device, copy=True), bases))
        nothing = (torch.empty(0, side, dtype=torch.float32, device=self.device) for side in self.param.shape[1:])
        gradient = Sum(terms) if len(terms) > 1 else terms[0] if terms else Product(*nothing)
        return Due(self._slot(), self._state(), gradient, bases, expert)
