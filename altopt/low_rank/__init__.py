"""A projected weight: its bases and their refresh, its gradient, its step, and the low-rank backward pass."""

from altopt.low_rank.handle import low_rank_backward

__all__ = ["low_rank_backward"]
