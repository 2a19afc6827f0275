"""One small case for each optimizer, for the tests that all of them must pass.

The stored checkpoints are of these cases, so add new ones and leave these as they are.
"""

import functools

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


def _lora(cls):
    def build(dtype=torch.float32, device="cpu", **options):
        names = "linear.lora_A", "linear.lora_B", "experts.lora_A", "experts.lora_B", "bias"
        params = parameters((4, 200), (300, 4), (2, 3, 20), (2, 12, 3), (7,), dtype=dtype, device=device)
        return cls(zip(names, params, strict=True), **{"lr": 1e-2, "weight_decay": 0.1, **options})

    return build


def _muon(bits):
    def build(dtype=torch.float32, device="cpu", **options):
        shapes = (48, 20), (20, 30), (2, 12, 20), (9, 40), (7,)
        *matrices, plain, bias = parameters(*shapes, dtype=dtype, device=device)
        groups = [{"params": matrices}, {"params": [plain, bias], "use_muon": False, "min_8bit_size": 100}]
        # Left to itself, the iteration's dtype would depend on the processor.
        return altopt.Muon(groups, **{"lr": 1e-2, "state_bits": bits, "ns_dtype": torch.float32, **options})

    return build


def _projected_muon(bits):
    def build(dtype=torch.float32, device="cpu", **options):
        shapes = (48, 20), (20, 48), (2, 12, 20), (40, 9), (7,)
        *matrices, table, bias = parameters(*shapes, dtype=dtype, device=device)
        keys = {"rank": 8, "update_proj_gap": 3}
        groups = [{"params": matrices, **keys}, {"params": [table, bias], "use_muon": False, **keys}]
        return altopt.Muon(groups, **{"lr": 1e-2, "state_bits": bits, **options})

    return build


CASES = {
    "adamw_8bit": _adamw_8bit,
    "galore_adamw": _galore(altopt.GaLoreAdamW),
    "galore_adamw_8bit": _galore(altopt.AdamW8bit),
    # Just after a refresh PᵀGQ is diagonal, and a smaller eps would turn the rounding beside the diagonal into updates.
    "galore_full": _galore(altopt.AdamW8bit, proj_type="full", eps=1e-3),
    "galore_residual": _galore(altopt.AdamW8bit, residual=True),
    "scaled_adamw": _lora(altopt.ScaledAdamW),
    "scaled_sgd": _lora(functools.partial(altopt.ScaledSGD, optimizer_reg=1.0)),
    "lora_adamw": _lora(altopt.lora.AdamW),
    "lora_sgd": _lora(altopt.lora.SGD),
    **{f"muon_{bits}": _muon(bits) for bits in (32, 8, 4)},
    **{f"galore_muon_{bits}": _projected_muon(bits) for bits in (32, 8, 4)},
}

each_optimizer = pytest.mark.parametrize("build", CASES.values(), ids=CASES)
