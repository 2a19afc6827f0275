"""Continuing a run from a checkpoint of torch's AdamW or Muon, bitsandbytes or galore-torch."""

from altopt.foreign.load import load_foreign_state

__all__ = ["load_foreign_state"]
