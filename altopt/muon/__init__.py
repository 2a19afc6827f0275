"""Muon: each matrix moves along its momentum, made nearly orthogonal."""

from altopt.muon.groups import muon_param_groups
from altopt.muon.optimizer import Muon

__all__ = ["Muon", "muon_param_groups"]
