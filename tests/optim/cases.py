"""One small case for each optimizer, for the tests that all of them must pass."""

import pytest
import torch

import altopt
from tests.training import parameters


def _galore(cls, **keys):
    def build(dtype=torch.float32, device="cpu", **options):
        *matrices, plain, bias = parameters((48, 20), (20, 48), (2, 12, 20), (9, 40), (7,), dtype=dtype, device=device)
        groups = [{"params": matrices, "rank": 8, "update_proj_gap": 3, **keys}, {"params": [plain, bias]}]
        small = {"min_8bit_size": 100} if cls is altopt.AdamW8bit else {}
        return cls(groups, **{"lr": 1e-2, "weight_decay": 0.1, **small, **options})

    return build


def _adamw_8bit(dtype=torch.float32, device="cpu", **options):
    params = parameters((70, 61), (7,), (), dtype=dtype, device=device)
    return altopt.AdamW8bit(params, **{"lr": 1e-2, "percentile_clipping": 50, **options})


CASES = {
    "adamw_8bit": _adamw_8bit,
    "galore_adamw": _galore(altopt.GaLoreAdamW),
    "galore_adamw_8bit": _galore(altopt.AdamW8bit),
    # Just after a refresh PᵀGQ is diagonal, and a smaller eps would turn the rounding beside the diagonal into updates.
    "galore_full": _galore(altopt.AdamW8bit, proj_type="full", eps=1e-3),
    "galore_residual": _galore(altopt.AdamW8bit, residual=True),
}

each_optimizer = pytest.mark.parametrize("build", CASES.values(), ids=CASES)
