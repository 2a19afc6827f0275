"""What the public GaLore classes share."""

import math
from typing import ClassVar

from altopt.galore.report import MemoryReport
from altopt.low_rank.adam import AdamDirections
from altopt.low_rank.geometry import geometry_of
from altopt.low_rank.rule import Projected
from altopt.optim.adamw import AdamWRule
from altopt.optim.optimizer import RuleOptimizer
from altopt.optim.rule import Rule
from altopt.optim.state import fields_of


class GaLore(RuleOptimizer):
    """AdamW whose groups with a `rank` are projected."""

    _algorithm = "galore_adamw"
    _other_algorithms = {"adamw": {}}  # noqa: RUF012
    _torch_eps: ClassVar[bool] = True

    def _make_rules(self) -> list[Rule]:
        adamw = AdamWRule(self._torch_eps)
        return [Projected(AdamDirections(adamw)), adamw]

    def memory_report(self) -> MemoryReport:
        """How many weights are projected, and the bytes of state beside AdamW's. Works before the first step too."""
        slots = [slot for slot in self.slots() if slot.param.requires_grad]
        projected = [slot.param for slot in slots if geometry_of(slot)]
        fields = [field for slot in slots for field in fields_of(self.layout_of(slot)).values()]
        return MemoryReport(
            projected_tensors=len(projected),
            tensors=len(slots),
            projected_weights=sum(param.numel() for param in projected),
            weights=sum(slot.param.numel() for slot in slots),
            state_bytes=sum(math.prod(field.shape) * field.dtype.itemsize for field in fields),
            adamw_bytes=sum(2 * slot.param.numel() * slot.param.element_size() for slot in slots),
        )
