"""What a draw would add to the variance at each ratio, in closed form from its scores.

With probabilities `pᵢ = min(1, sᵢ / t)`, a draw adds `Σ(1/pᵢ − 1)sᵢ²`, which is `t·Σsᵢ − Σsᵢ²` over the scores
below `t`. `Σsᵢ²` over all of them stands for the gradient's own variance.
"""

import torch
from torch import Tensor

RATIOS = 64
"""A curve has a value for each of 1/64, 2/64, … 1 of the items whose score is above zero."""
COUNT, SIZE, TOKENS, LIVE, NORM = range(5)
"""The columns: 1 for a usable draw; its items; its block's tokens; the share of scores above zero; their norm."""
VARIANCE, HELD = slice(5, 5 + RATIOS), slice(5 + RATIOS, 5 + 2 * RATIOS)
"""The added variance as a share of the gradient's own, and the share of the scores' sum that is kept."""
COLUMNS = HELD.stop


def curves_of(scores: Tensor, sizes: Tensor, tokens: Tensor) -> Tensor:
    """A row for each of `scores`, whose `LIVE` is a share of `sizes` items. Zero or non-finite scores give zeros."""
    count = scores.shape[1]
    ordered = torch.nn.functional.pad(scores, (1, 0)).sort(dim=1).values
    largest = ordered[:, -1:].clone()
    ordered /= largest
    sums, squares = ordered.cumsum(1), ordered.square().cumsum(1)
    above = torch.arange(count, -1, -1, device=scores.device)
    kept_at_each_threshold = torch.where(ordered > 0, sums / ordered + above, torch.inf)
    positive = (ordered > 0).sum(dim=1)
    targets = positive[:, None] * torch.arange(1, RATIOS + 1, device=scores.device) / RATIOS
    last_below = (torch.searchsorted(-kept_at_each_threshold, -targets, right=True) - 1).clamp(0, count)
    sum_below, squares_below = sums.gather(1, last_below), squares.gather(1, last_below)
    threshold = (sum_below / (targets - above[last_below]).clamp(min=1e-6)).clamp(min=1e-30)
    # One outlier must not outweigh many later draws.
    variance = ((threshold * sum_below - squares_below) / squares[:, -1:]).clamp(0, 1)
    held = (1 - (sum_below - squares_below / threshold) / sums[:, -1:]).clamp(0, 1)
    live = (positive / sizes).clamp(max=1)
    norm = largest[:, 0] * squares[:, -1].sqrt()
    table = torch.cat([torch.stack([torch.ones_like(live), sizes, tokens, live, norm], dim=1), variance, held], dim=1)
    return torch.where(table.isfinite().all(dim=1, keepdim=True), table, 0.0)


def from_shares_of_all(table: Tensor) -> Tensor:
    """Convert a table of format 2, whose ratios were shares of all the items. Its rows may be sums of several."""
    live = (table[:, LIVE] / table[:, COUNT]).nan_to_num(0).clamp(max=1)
    places = (live[:, None] * torch.arange(1, RATIOS + 1, device="cpu") - 1).clamp(min=0)
    below, above = places.floor().long(), places.ceil().long()
    parts = (table[:, columns] for columns in (VARIANCE, HELD))
    stretched = (part.gather(1, below).lerp(part.gather(1, above), places - below) for part in parts)
    return torch.cat([table[:, : VARIANCE.start], *stretched], dim=1)


def least_ratios(table: Tensor, budget: float) -> list[float]:
    """For each row, the least ratio whose variance is within the budget; 1 for a row of which nothing is known."""
    over = (table[:, VARIANCE] > budget) | (table[:, COUNT, None] == 0)
    return [min(1.0, (count + 1) / RATIOS) for count in over.sum(dim=1).tolist()]


def at_ratios(table: Tensor, columns: slice, ratios: list[float]) -> Tensor:
    """Each row's value at its own ratio."""
    places = torch.tensor([max(1, round(ratio * RATIOS)) - 1 for ratio in ratios], device="cpu").long()
    return table[:, columns].gather(1, places[:, None])[:, 0].double()
