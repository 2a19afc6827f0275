"""The `cpp` and `cuda` backends."""

from altopt.kernels.operation import native
from altopt.kernels.residual.spec import RESIDUAL_RECORD

measure_residual = native("measure_residual", RESIDUAL_RECORD)
fold_residual = native("fold_residual", RESIDUAL_RECORD)
