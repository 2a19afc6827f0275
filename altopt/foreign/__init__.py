"""Continuing a run from a checkpoint of torch's AdamW, bitsandbytes or galore-torch."""

from altopt.foreign.load import load_foreign_state

__all__ = ["load_foreign_state"]
