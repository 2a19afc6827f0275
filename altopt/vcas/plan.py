"""What one forward pass of one block settles for its backward pass, whatever happens to the scheme in between."""

from collections.abc import Container
from typing import NamedTuple, Protocol

from torch import Tensor

from altopt.kernels.sampling.spec import slots_for
from altopt.vcas.budget import Budget
from altopt.vcas.controller import Controller
from altopt.vcas.probe import Probe
from altopt.vcas.sampler import Sampler
from altopt.vcas.selection import Selection


class Plan(NamedTuple):
    sampler: Sampler
    keep: float = 1.0
    """The share of all the samples that the block keeps. Under a budget it is only a forecast."""
    drops: bool = False
    """Whether that is below the ratio of the block above."""
    row_ratios: tuple[float, ...] = ()
    """It has one for every linear layer of the model, and is empty in an exact pass."""
    probe: Probe | None = None
    controller: Controller | None = None
    """It is told of the backward pass."""
    measures: bool = False
    """Whether the controller is given the scores too."""
    busy: Container[int] | None = None
    """The layers that look at their rows, if not all that have something to drop."""
    tokens: int = 0
    share: float = 1.0
    """The share of a gradient's rows that belongs to kept samples, where the dropped ones stay in it as zeros."""
    survivors: tuple[Tensor, int] | None = None
    """`Selection.survivors`, while the block is recomputed on the kept samples."""
    replayed: bool = False
    """Whether a checkpoint's recomputation is sure to follow this same plan."""
    budget: Budget | None = None

    @property
    def anchor(self) -> Tensor | None:
        return self.probe.anchor if self.probe else None

    def row_ratio(self, layer: int) -> float:
        return self.row_ratios[layer] if self.row_ratios and (self.busy is None or layer in self.busy) else 1.0

    def row_target(self, layer: int, rows: int) -> tuple[float, float | None]:
        """The target and the budget of the layer's draw."""
        ratio = self.row_ratio(layer)
        return (ratio, self.budget.w_var_tau) if self.budget else (max(1, ratio * self.share * rows), None)

    def scans(self, layer: int) -> bool:
        """Whether the layer takes the norms of its rows, to draw from them or to skip those without a gradient."""
        if self.busy is not None:
            return layer in self.busy or self.share < 1
        return self.keep < 1 or self.row_ratio(layer) < 1

    def is_exact(self, layer: int) -> bool:
        return self.keep == 1 and not (self.probe or ((self.row_ratios or self.busy) and self.scans(layer)))

    def target(self, samples: int) -> float:
        """How many samples to keep on average: at least one, or a pass could give no gradient at all.

        A block that drops none has room for all that the one above can keep. So its draw changes nothing, unless a
        dropped sample has gradient again, and then it is an unbiased draw like any other.
        """
        return max(1, self.keep * samples) if self.drops else slots_for(self.keep * samples)

    def kept_samples(self, block: int, grad: Tensor, *, gathers: bool = True) -> tuple[Selection, Tensor] | None:
        """The samples that go on from the block's output, and their gradient; or None if `grad` goes on as it is.

        `gathers` says whether the caller gains from being rid of samples whose gradient is zero already.
        """
        if (budget := self.budget) and not budget.thinning.is_first_to_ask():
            return budget.thinning.survivors(grad, self.sampler.backend_name) if gathers else None
        norms, size = self._sample_norms(block, grad), len(grad)
        if budget is None:
            return self.sampler.keep_samples(grad, norms, target) if (target := self.target(size)) < size else None
        if self.keep == 1 or size == 1:
            return None
        budget.thinning.selection, kept = self.sampler.keep_samples(grad, norms, budget.keep, budget.act_var_tau)
        return budget.thinning.selection, kept

    def _sample_norms(self, block: int, grad: Tensor) -> Tensor:
        """The norm of each sample's gradient, which is also reported to whatever measures this pass."""
        norms = self.sampler.sample_norms(grad)
        if self.probe and not self.row_ratios:
            self.probe.record_block(block, norms)
        if self.controller and self.measures:
            self.controller.add_samples(block, norms, self.tokens)
        return norms


class Planner(Protocol):
    """What the stand-ins in a model ask of a scheme."""

    sample: bool
    cal_var: bool
    fixed: bool

    @property
    def adaptive(self) -> bool: ...

    def controller_of_pass(self) -> Controller | None: ...

    def plan_of_block(self, block: int, tokens: int) -> Plan: ...

    def plan_of_head(self) -> Plan | None: ...
