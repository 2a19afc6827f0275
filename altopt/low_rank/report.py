"""What an optimizer's state costs."""

import math
from dataclasses import dataclass

from altopt.low_rank.geometry import geometry_of
from altopt.optim.optimizer import RuleOptimizer
from altopt.optim.state import fields_of


@dataclass(frozen=True)
class MemoryReport:
    """Counts are of trainable parameters, over all shards, once each has been stepped. `str()` gives two lines."""

    projected_tensors: int
    tensors: int
    projected_weights: int
    """The number of values in the projected tensors."""
    weights: int
    state_bytes: int
    adamw_bytes: int
    """What `torch.optim.AdamW` would keep: two moments in each parameter's own dtype."""

    def __str__(self) -> str:
        share = f" ({self.state_bytes / self.adamw_bytes:.1%})" if self.adamw_bytes else ""
        return (
            f"projected: {self.projected_weights:,} of {self.weights:,} weights, "
            f"in {self.projected_tensors} of {self.tensors} tensors\n"
            f"state: {self.state_bytes:,} bytes, against AdamW's {self.adamw_bytes:,}{share}"
        )


class ReportingOptimizer(RuleOptimizer):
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
