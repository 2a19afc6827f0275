"""What this CPU can do."""

import pytest
import torch


def has_products(dtype):
    """Without instructions for bf16, torch multiplies it over ten times slower than fp32, and oneDNN not at all."""
    return dtype != torch.bfloat16 or (
        torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def require_products(dtype):
    if not has_products(dtype):
        pytest.skip(f"this CPU has no {dtype} products, so the baseline would flatter altopt")
