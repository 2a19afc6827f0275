"""Every causal language model of transformers' that builds tiny has its own loss and gradients under the fused head."""

import pytest
import torch

import altopt
from altopt.head.logits import Logits
from tests.head.models import gradients
from tests.models.architectures import tiny_causal_models

IDS = torch.randint(3, 32, (2, 8), generator=torch.Generator().manual_seed(0))
LABELS = IDS.masked_fill(torch.arange(8) < 3, -100)
COMMON = {"llama", "gpt2", "qwen3", "qwen3_moe", "mixtral", "gemma2", "cohere", "granite", "deepseek_v3", "mamba"}


def results(model, factor=1):
    """Whether no logits were formed; and the logits, the loss and the gradients. `factor` changes only the rounding."""
    routing = {"output_router_logits": True} if hasattr(model.config, "router_aux_loss_coef") else {}
    outputs = model(input_ids=IDS, labels=LABELS, use_cache=False, **routing)
    grads = [each / factor for each in gradients(model, lambda _: factor * outputs.loss)]
    is_fused = isinstance(outputs.logits, Logits) and outputs.logits.lazy.operands.deferral.reader is None
    return is_fused, [outputs.logits.detach(), *grads]


def error(found, expected):
    """A gradient that is zero but for rounding, as that of a key's bias is, has no relative error."""
    floor = 1e-3 * max(each.norm() for each in expected[2:])
    return float(max((a - b).norm() / max(b.norm(), floor) for a, b in zip(found, expected, strict=True)))


@pytest.mark.filterwarnings("ignore")
def test_every_architecture():
    fused, own, wrong = set(), set(), {}
    for kind, model in tiny_causal_models():
        try:
            _, expected = results(model.eval())
        except (IndexError, RuntimeError, ValueError):  # These sizes do not suit it, or it needs other inputs.
            continue
        with altopt.fuse_head(model) as head:
            (is_fused, found), obstacle = results(model), head.obstacle()
        (fused if is_fused else own).add(kind)
        assert is_fused == (obstacle is None), (kind, obstacle)
        # A few models magnify rounding beyond the tolerance, with their own head too.
        if not (ours := error(found, expected)) < 1e-5 and not ours < 3 * error(results(model, 3)[1], expected):
            wrong[kind] = ours
    assert not wrong
    assert fused >= COMMON
    assert len(fused) >= max(120, 20 * len(own))
