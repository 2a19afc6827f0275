"""The `cpp` backend."""

from altopt.kernels.momentum.spec import MOMENTUM_RECORD
from altopt.kernels.operation import native

BACKENDS = ("cpp",)
momentum_update = native("momentum_update", MOMENTUM_RECORD)
