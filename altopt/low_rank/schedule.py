"""When a weight's bases are recomputed."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from altopt.optim.slots import Group

_SHORTEST_GAP, _LONGEST_GAP, _SHARE_OF_THE_RUN = 5, 200, 2


def is_due(state: Mapping[str, Any], group: Group) -> bool:
    """Whether the next step recomputes a basis."""
    return is_scheduled(state.get("step", 0), group["update_proj_gap"]) or state["waiting_count"] > 0


def is_scheduled(steps: int, gap: int | str) -> bool:
    """Whether a refresh follows this many steps."""
    return _is_automatic_refresh(int(steps)) if isinstance(gap, str) else steps % gap == 0


@lru_cache(maxsize=64)
def _is_automatic_refresh(steps: int) -> bool:
    """The gap is a share of the steps so far, so that short and long runs both get enough, and none pays much."""
    last = 0
    while (gap := max(_SHORTEST_GAP, last // _SHARE_OF_THE_RUN)) < _LONGEST_GAP and last < steps:
        last += gap
    return steps >= last and (steps - last) % _LONGEST_GAP == 0
