"""The `cpp` and `cuda` backends."""

from altopt.kernels.operation import native
from altopt.kernels.sgd.spec import SGD_RECORD

sgd_update = native("sgd_update", SGD_RECORD)
