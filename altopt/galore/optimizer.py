"""What the public GaLore classes share."""

import math
from typing import ClassVar

from altopt.galore.geometry import geometry_of
from altopt.galore.low_rank_gradient import LowRankGradient, projection_of
from altopt.galore.report import MemoryReport
from altopt.galore.rule import GaLoreRule
from altopt.optim.adamw import AdamWRule
from altopt.optim.optimizer import RuleOptimizer
from altopt.optim.rule import Rule
from altopt.optim.slots import Slot
from altopt.optim.state import fields_of


class GaLore(RuleOptimizer):
    """AdamW whose groups with a `rank` are projected."""

    _algorithm = "galore_adamw"
    _torch_eps: ClassVar[bool] = True

    def _make_rules(self) -> list[Rule]:
        adamw = AdamWRule(self._torch_eps)
        return [GaLoreRule(adamw), adamw]

    def _gradients(self) -> list[Slot]:
        slots = super()._gradients()
        if self._check_backward is not None:
            self._check_backward()
        if LowRankGradient not in {type(slot[1]) for slot in slots}:
            return slots
        projections = [projection_of(slot.grad) for slot in slots]
        return [
            projection.for_step(slot, self.state.get(slot.param, {})) if projection else slot
            for slot, projection in zip(slots, projections, strict=True)
        ]

    def memory_report(self) -> MemoryReport:
        """How many weights are projected, and the bytes of state beside AdamW's. Works before the first step too."""
        slots = [slot for slot in self._slots() if slot.param.requires_grad]
        projected = [slot.param for slot in slots if geometry_of(slot)]
        fields = [field for slot in slots for field in fields_of(self._layout(slot)).values()]
        return MemoryReport(
            projected_tensors=len(projected),
            tensors=len(slots),
            projected_weights=sum(param.numel() for param in projected),
            weights=sum(slot.param.numel() for slot in slots),
            state_bytes=sum(math.prod(field.shape) * field.dtype.itemsize for field in fields),
            adamw_bytes=sum(2 * slot.param.numel() * slot.param.element_size() for slot in slots),
        )
