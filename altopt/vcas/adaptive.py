"""From a controller's curves to ratios, to the blocks in which those pay, and to the logs."""

import functools
from typing import Any

from torch import Tensor, nn

from altopt.kernels.sampling.spec import WORTH_PACKING
from altopt.vcas import curves, payoff
from altopt.vcas.arguments import VcasSampleArguments
from altopt.vcas.installation import Installation

_BEST_CASE = 0.25  # The share of rows or samples that are taken to be needed, in the best case.


class Outlook:
    """What follows from one state of the curves. Its ratios are those in effect: 1 where sampling does not pay.

    They are shares of what has a gradient. `live_samples` is the usual share of the samples that have one.
    """

    def __init__(self, table: Tensor, installed: Installation, args: VcasSampleArguments) -> None:
        self.device, self._layers_of_blocks, (blocks, _) = installed.device, installed.layers_of_blocks, installed.sizes
        self._shapes = list(map(_shape_of, installed.layers()))
        # One ratio serves all blocks: samples are dropped once, at the top, and so they are measured there.
        self._of_samples, self._of_layers = table[:blocks][table[:blocks, curves.COUNT] > 0][-1:], table[blocks:]
        self.keep = _if_useful(max(curves.least_ratios(self._of_samples, args.act_var_tau), default=1.0))
        self.live_samples = _if_useful(max(self._of_samples[:, curves.LIVE].tolist(), default=1.0))
        kept, needed = self.keep * self.live_samples, curves.least_ratios(self._of_layers, args.w_var_tau)
        # Where rows of zeros make it worth gathering, even a high ratio of the others is useful.
        lives = self._of_layers[:, curves.LIVE].tolist()
        drawn = [_if_useful(ratio * live) if ratio < 1 else 1.0 for ratio, live in zip(needed, lives, strict=True)]
        self.is_known = bool(self._of_layers.any())
        self.verdicts, self._tokens = [], []
        facts = self._of_layers[:, : curves.NORM].tolist()
        for numbers in installed.layers_of_blocks:
            seen = {number: facts[number] for number in numbers if facts[number][curves.COUNT]}
            layers = [
                self._layer(number, min(1.0, size / tokens / kept), live, drawn[number])
                for number, (_, size, tokens, live) in seen.items()
            ]
            self.verdicts.append(payoff.verdict(layers, kept, self.device))
            self._tokens.append(max((each[curves.TOKENS] for each in seen.values()), default=0))
        busy = {number for each in self.paying for number in each.busy}
        self.row_ratios = [ratio if at in busy and drawn[at] < 1 else 1.0 for at, ratio in enumerate(needed)]
        if not self.paying:
            self.keep = self.live_samples = 1.0

    @functools.cached_property
    def least_tokens_to_measure(self) -> list[float]:
        """For each block, the number of tokens below which not even the best case would pay."""
        least = []
        for numbers in self._layers_of_blocks:
            layers = [self._layer(number, 1, _BEST_CASE, _BEST_CASE) for number in numbers]
            least.append(min(payoff.verdict(layers, keep, self.device).least_tokens for keep in (1, _BEST_CASE)))
        return least

    @property
    def paying(self) -> list[payoff.Verdict]:
        """The verdicts of the blocks that are sampled in a batch of the usual size."""
        return [each for each, tokens in zip(self.verdicts, self._tokens, strict=True) if tokens >= each.least_tokens]

    @property
    def flops_ratio(self) -> float:
        exact = sum(each.exact_flops for each in self.verdicts)
        return 1 - sum(each.saved_flops for each in self.paying) / exact if exact else 1.0

    @property
    def held(self) -> float:
        """The share of the samples' gradient norms that is kept."""
        shares = curves.at_ratios(self._of_samples, curves.HELD, [self.keep] * len(self._of_samples))
        return min((share for share in shares.tolist() if share), default=1.0)

    def variances(self) -> tuple[float, float, float]:
        """Estimates of `sgd_var`, `act_var` and `w_var`."""
        own = self._of_layers[:, curves.NORM].double().square()
        samples = curves.at_ratios(self._of_samples, curves.VARIANCE, [self.keep] * len(self._of_samples)).sum()
        rows = curves.at_ratios(self._of_layers, curves.VARIANCE, self.row_ratios)
        return float(own.sum()), float(samples * own.sum()), float(rows @ own)

    def _layer(self, number: int, rows_per_token: float, live: float, ratio: float) -> payoff.Layer:
        return payoff.Layer(number, *self._shapes[number], rows_per_token, live, ratio)


def _shape_of(layer: Any) -> tuple[int, int, bool]:
    """Its inputs, its outputs, and whether it trains."""
    if layer is None:
        return 0, 0, False
    inputs, outputs = reversed(layer.weight.shape) if isinstance(layer, nn.Linear) else layer.weight.shape
    return inputs, outputs, layer.weight.requires_grad


def _if_useful(ratio: float) -> float:
    return ratio if ratio <= WORTH_PACKING else 1.0
