"""The low-rank backward pass: a projected weight's gradient is computed in its subspace, and never whole."""

from altopt.low_rank.handle import low_rank_backward

__all__ = ["low_rank_backward"]
