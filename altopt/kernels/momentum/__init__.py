"""Advancing a momentum, and taking the direction and its norm in the same pass."""
