"""Narrow weights: codes and a thin update on the device, and the float weights on the host or in a file."""

from altopt.narrow.model import quantize

__all__ = ["quantize"]
