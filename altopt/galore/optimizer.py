"""What the public GaLore classes share."""

from typing import ClassVar

from altopt.low_rank.adam import AdamDirections
from altopt.low_rank.report import ReportingOptimizer
from altopt.low_rank.rule import Projected
from altopt.optim.adamw import AdamWRule
from altopt.optim.rule import Rule


class GaLore(ReportingOptimizer):
    """AdamW whose groups with a `rank` are projected."""

    _algorithm = "galore_adamw"
    _other_algorithms = {"adamw": {}}  # noqa: RUF012
    _torch_eps: ClassVar[bool] = True

    def _make_rules(self) -> list[Rule]:
        adamw = AdamWRule(self._torch_eps)
        return [Projected(AdamDirections(adamw)), adamw]
