"""What an optimizer's state costs."""

from dataclasses import dataclass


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
