"""The softmax's gradient and summary on every backend, against autograd in fp64."""

import math

import pytest
import torch

from altopt.kernels.backends import Backend
from altopt.kernels.softmax.spec import Curve, SoftmaxJob, Summary, softmax_gradient

DTYPES = {torch.float32: 1e-5, torch.bfloat16: 8e-3, torch.float16: 1e-3}


def run(variant, products, targets, summary=None, **options):
    """The products lie, misaligned, amid NaNs that a stray read would spread and a stray write would replace."""
    whole = torch.full((products.numel() + 2,), math.nan, dtype=products.dtype, device=variant.device)
    own = whole[1:-1].view(products.shape).copy_(products)
    filled = (torch.empty(len(own), 7) if summary is None else summary).to(variant.device, copy=True)
    job = SoftmaxJob(own, targets.to(variant.device), filled, is_summarised=summary is not None, **options)
    softmax_gradient(variant.backend, job)
    assert whole[[0, -1]].isnan().all()
    return own.cpu(), filled.cpu()


def expected(products, targets, curve):
    products = products.double().requires_grad_()
    logits = curve.of(products)
    losses, p = torch.nn.functional.cross_entropy(logits, targets, reduction="none"), logits.softmax(1)
    [gradient], top = torch.autograd.grad(losses.sum(), products), logits.amax(1)
    figures = top / curve.outer, logits.logsumexp(1) - top, losses, torch.special.entr(p).sum(1), logits.mean(1)
    figures += p.square().sum(1).log(), products.argmax(1) == targets
    return gradient / curve.slope, torch.stack(figures, 1).detach()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("curve", [Curve(), Curve(0.3), Curve(5.0, 0.1)], ids=["plain", "scaled", "capped"])
def test_the_gradient_and_the_summary(variant, dtype, curve):
    for width in (1, 37, 4500):
        products = (4 * torch.randn(4, width) + torch.linspace(-5, 5, width)).to(dtype)
        targets = torch.tensor([0, width - 1, width // 2, products[3].argmax()])
        gradient, summary = run(variant, products, targets, curve=curve, gain=64)
        right_gradient, right_summary = expected(products, targets, curve)
        torch.testing.assert_close(gradient.double() / 64, right_gradient, rtol=DTYPES[dtype], atol=2e-7)
        torch.testing.assert_close(summary.double(), right_summary, rtol=2e-6, atol=5e-6)


def test_a_summary_gives_any_of_the_columns(variant):
    products, targets, curve = 3 * torch.randn(3, 50), torch.tensor([3, 20, 45]), Curve(4.0, 0.2)
    gradient, summary = run(variant, products, targets, curve=curve)
    part, after = run(variant, products[:, 10:45], targets - 10, summary, curve=curve)
    torch.testing.assert_close(part, gradient[:, 10:45], rtol=1e-6, atol=1e-8)
    assert torch.equal(after, summary)


def test_a_target_outside_the_row_has_no_loss(variant):
    products = torch.randn(3, 21)
    gradient, summary = run(variant, products, torch.tensor([-100, 21, 1 << 32]))
    torch.testing.assert_close(gradient, products.softmax(1))
    assert not summary[:, [2, 6]].any()


def test_only_the_first_of_equal_products_is_the_top(variant):
    products = torch.zeros(2, 40).index_fill_(1, torch.tensor([5, 33]), 1)
    assert Summary(*run(variant, products, torch.tensor([5, 33]))[1].T).is_top.tolist() == [1, 0]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Triton's interpreter computes with numpy.
def test_extreme_products_give_what_torch_does(variant):
    products, targets = torch.randn(6, 40), torch.full((6,), 2)
    products[:, 7] = torch.tensor([-math.inf, 1e30, -1e30, math.inf, math.nan, 0])
    products[5] -= 1e4
    gradient, summary = run(variant, products, targets)
    right_gradient, right_summary = expected(products, targets, Curve())
    torch.testing.assert_close(gradient, right_gradient.float(), equal_nan=True)
    torch.testing.assert_close(summary[:, 2:4], right_summary[:, 2:4].float(), equal_nan=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"products": torch.zeros(5, 2).T}, "not contiguous"),
        ({"targets": torch.zeros(3, dtype=torch.int64)}, "targets has shape"),
        ({"curve": Curve(-1.0)}, "rising curve"),
    ],
)
def test_a_job_is_checked(change, message):
    job = SoftmaxJob(torch.zeros(2, 5), torch.zeros(2, dtype=torch.int64), torch.zeros(2, 7))
    with pytest.raises(ValueError, match=message):
        softmax_gradient(Backend("reference"), job._replace(**change))
