"""The settings of the adaptation."""

import math
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any


def _option(default: float, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass
class VcasSampleArguments:
    """How much variance sampling may add, and how fast the ratios follow. `HfArgumentParser` reads it."""

    act_var_tau: float = _option(0.025, "The variance that dropping samples may add, as a share of SGD's own.")
    w_var_tau: float = _option(0.025, "The variance that dropping token rows may add, as a share of SGD's own.")
    cal_var_freq: int = _option(100, "Optimizer steps between two probes.")
    s_update_step: float = _option(0.01, "How far a probe moves s, the share of the gradient norms that is kept.")
    w_ratio_mul: float = _option(0.95, "The factor by which a probe moves a layer's ratio of token rows.")
    cal_var_m: int = _option(2, "Batches in a probe, and sampled passes for each of them.")
    act_sched_decay: float = _option(0.6, "The weight of the old value when a probe moves a block's ratio of samples.")
    param_sample_ratio: float = _option(0.01, "The share of each weight's entries on which variances are measured.")

    def __post_init__(self) -> None:
        self.check()

    def check(self) -> None:
        """Raise a `ValueError` that names the first setting out of range."""
        for names, kind, allowed, wanted in (
            (("act_var_tau", "w_var_tau"), Real, lambda x: 0 <= x < math.inf, "a finite number, at least 0"),
            (("cal_var_freq",), Integral, lambda x: x >= 1, "a whole number, at least 1"),
            (("cal_var_m",), Integral, lambda x: x >= 2, "a whole number, at least 2 (a variance needs two batches)"),
            (("s_update_step", "act_sched_decay"), Real, lambda x: 0 <= x <= 1, "in [0, 1]"),
            (("w_ratio_mul", "param_sample_ratio"), Real, lambda x: 0 < x <= 1, "in (0, 1]"),
        ):
            for name in names:
                value = getattr(self, name)
                if isinstance(value, bool) or not isinstance(value, kind) or not allowed(value):
                    raise ValueError(f"{name} must be {wanted}, not {value!r}")
