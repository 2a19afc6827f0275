"""The codes of narrow weights."""
