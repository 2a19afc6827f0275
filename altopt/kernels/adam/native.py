"""The `cpp` and `cuda` backends."""

from altopt.kernels.adam.spec import ADAM_RECORD
from altopt.kernels.operation import native

adam_update = native("adam_update", ADAM_RECORD)
