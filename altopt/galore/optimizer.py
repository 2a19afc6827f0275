"""AdamW whose groups with a `rank` are projected."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from altopt._warnings import warn
from altopt.galore.geometry import GROUP_DEFAULTS, basis_fields, check_projection_options, geometry_of
from altopt.galore.projector import Projector
from altopt.galore.refresh import is_due, refresh
from altopt.galore.report import MemoryReport
from altopt.galore.step import ProjectedWeight, step_projected
from altopt.kernels.backends import Backend, select_backend
from altopt.optim.adamw import AdamW
from altopt.optim.replay import Step
from altopt.optim.shards import local, shard_of
from altopt.optim.slots import Field, Layout, Slot


class GaLore(AdamW):
    """All that the public classes share; they differ in their arguments, their width and where `eps` goes."""

    _algorithm = "galore_adamw"
    _optional_keys = ("rank", *GROUP_DEFAULTS)
    _matching_keys = ("rank", "proj_type", "residual", "convolution")
    _kept_keys = (*AdamW._kept_keys, "has_matrices")

    def memory_report(self) -> MemoryReport:
        """How many weights are projected, and the bytes of state beside AdamW's. Works before the first step too."""
        slots = [slot for slot in self._slots() if slot.param.requires_grad]
        projected = [slot.param for slot in slots if geometry_of(slot)]
        fields = [entry for slot in slots for entry in self._layout(slot).values() if isinstance(entry, Field)]
        return MemoryReport(
            projected_tensors=len(projected),
            tensors=len(slots),
            projected_weights=sum(param.numel() for param in projected),
            weights=sum(slot.param.numel() for slot in slots),
            state_bytes=sum(field.nbytes for field in fields),
            adamw_bytes=sum(2 * slot.param.numel() * slot.param.element_size() for slot in slots),
        )

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        if "rank" in group:
            check_projection_options(group)

    def _adopt_group(self, group: dict[str, Any]) -> None:
        if "rank" in group:
            group |= GROUP_DEFAULTS | group | {"has_matrices": any(param.ndim > 1 for param in group["params"])}
        elif idle := [key for key in GROUP_DEFAULTS if key in group]:
            warn(f"a group without a 'rank' is not projected, so its {', '.join(idle)} has no effect")
        super()._adopt_group(group)
        clamped = [slot for slot in self._slots() if (shape := geometry_of(slot)) and shape.rank < slot.group["rank"]]
        if clamped and clamped[0].group is group:
            warn(f"rank {group['rank']} is above the short side of {clamped[0].name}; such ranks are clamped to it")

    def _check_slot(self, slot: Slot) -> None:
        super()._check_slot(slot)
        group = slot.group
        if slot.param.ndim == 1 and group.get("has_matrices") and all(each.ndim == 1 for each in group["params"]):
            raise ValueError(
                f"the matrices of a projected group were flattened into {slot.name}, as ZeRO and FSDP1 do; "
                "GaLore needs their shapes, and works with DDP and FSDP2 (fully_shard)"
            )

    def _fits(self, slot: Slot, state: dict[str, Any]) -> bool:
        geometry = geometry_of(slot)
        if geometry is None:
            return "waiting" not in state and super()._fits(slot, state)
        for key, field in basis_fields(geometry).items():
            if key not in state or state[key].shape != field.local_shape(slot.param):
                return False
        return super()._fits(slot, state) and ("residual_norm" in state) == slot.group["residual"]

    def _moment_shape(self, slot: Slot) -> tuple[int, ...]:
        geometry = geometry_of(slot)
        return geometry.moment_shape if geometry else super()._moment_shape(slot)

    def _layout_for(self, slot: Slot, quantized: bool, clipped: bool) -> Layout:
        layout = super()._layout_for(slot, quantized, clipped)
        if geometry := geometry_of(slot):
            layout |= geometry.layout()
            if slot.group["residual"]:
                layout["residual_norm"] = Field(geometry.stack, split=bool(geometry.stack))
        return layout

    def _update(self, slots: Sequence[Slot], backend: Backend) -> None:
        plain, weights = [], []
        for slot in slots:
            if (geometry := geometry_of(slot)) is None:
                plain.append(slot)
                continue
            projector = Projector(backend, geometry, self._state(slot))
            if not slot.low_rank and is_due(projector.state, slot.group):
                refresh(backend, slot, projector.state, geometry)
                if len(geometry.sides) == 2 and slot.group["refresh"] == "svd" and not shard_of(slot.param):
                    slot = slot._replace(grad=projector.down_like_galore_torch(local(slot.grad)), low_rank=True)
            weights.append(ProjectedWeight(slot, projector, self._move(slot.group, self._scale(slot))))
        # Only now: a refresh is what may run out of memory, and a retried step must not count twice.
        for weight in weights:
            weight.projector.state["step"] += 1
        if weights:
            step_projected(backend, weights, self._adam_job, self._skips)
        super()._update(plain, backend)

    def _scale(self, slot: Slot) -> float:
        return float(slot.group["scale"]) if geometry_of(slot) else 1.0

    def _is_steady(self, step: Step) -> bool:
        states = zip(step.states, step.slots, strict=True)
        return not any(is_due(state, slot.group) for state, slot in states if "waiting" in state)

    def _is_projected(self, slot: Slot) -> bool:
        return geometry_of(slot) is not None

    def _check_low_rank_gradients(self, purpose: str) -> None:
        if any(group.get("residual") for group in self.param_groups if "rank" in group):
            raise ValueError(f"residual=True needs the whole gradient, so it cannot be combined with {purpose}")

    def _steady_projector(self, slot: Slot) -> Projector | None:
        """None unless the next step keeps its basis and reads nothing but the projected gradient."""
        geometry, state = geometry_of(slot), self.state.get(slot.param, {})
        if geometry is None or slot.group["residual"] or is_due(state, slot.group):
            return None
        return Projector(select_backend(self._backend_choice, slot.param.device), geometry, state)

    def _low_rank_gradient(self, slot: Slot) -> Tensor | None:
        projector = self._steady_projector(slot)
        return projector.down(local(slot.grad)) if projector else None
