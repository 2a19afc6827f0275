"""What one forward pass of one block settles for its backward pass, whatever happens to the scheme in between."""

from typing import NamedTuple

from torch import Tensor

from altopt.kernels.sampling.spec import slots_for
from altopt.vcas.probe import Probe
from altopt.vcas.sampler import Sampler


class Plan(NamedTuple):
    sampler: Sampler
    keep: float = 1.0
    """The block's ratio of samples."""
    drops: bool = False
    """Whether that is below the ratio of the block above."""
    row_ratios: tuple[float, ...] = ()
    """For every linear layer of the model; empty in an exact pass."""
    probe: Probe | None = None
    survivors: tuple[Tensor, int] | None = None
    """`Selection.survivors`, while the block is recomputed on the kept samples."""
    replayed: bool = False
    """Whether a checkpoint's recomputation is sure to follow this same plan."""

    @property
    def anchor(self) -> Tensor | None:
        return self.probe.anchor if self.probe else None

    def row_ratio(self, layer: int) -> float:
        return self.row_ratios[layer] if self.row_ratios else 1.0

    def is_exact(self, layer: int) -> bool:
        return self.keep == 1 and self.row_ratio(layer) == 1 and not self.probe

    def target(self, samples: int) -> float:
        """How many samples to keep on average.

        A block that drops none has room for all that the one above can keep. So its draw changes nothing, unless a
        dropped sample has gradient again, and then it is an unbiased draw like any other.
        """
        return self.keep * samples if self.drops else slots_for(self.keep * samples)
