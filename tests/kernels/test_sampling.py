"""Row norms, the draw and the gathered products on every backend, against their definitions in fp64."""

import math

import pytest
import torch

from altopt.kernels.backends import Backend
from altopt.kernels.sampling import spec as sampling
from altopt.kernels.sampling.spec import CERTAIN, Rows
from tests.variants import compiled, each_backend, on

DTYPES = {torch.float32: 1e-5, torch.bfloat16: 8e-3, torch.float16: 1e-3}
SCORES = {
    "uneven": lambda: torch.rand(37) ** 6,
    "equal": lambda: torch.ones(12),
    "mostly-zero": lambda: torch.rand(40) * (torch.arange(40) % 7 == 3),
    "all-zero": lambda: torch.zeros(9),
    "one": lambda: torch.ones(1),
    "geometric": lambda: 2.0 ** -torch.arange(100.0),
    "tiny": lambda: torch.rand(20) * 1e-37,
    "long": lambda: torch.randn(4500).exp(),
}


def window(variant, height, width, dtype):
    """A misaligned matrix with gaps between its rows, amid NaNs that a stray read would spread."""
    whole = torch.full((height + 2, width + 3), math.nan, dtype=dtype, device=variant.device)
    return whole[1:-1, 1 : width + 1].copy_(torch.randn(height, width))


def keep_probabilities(scores, target):
    """By bisection, which no backend uses."""
    scores, low, high = scores.double().cpu(), -200.0, 200.0
    for _ in range(70):
        middle = (low + high) / 2
        low, high = (middle, high) if (scores * 2**middle).clamp(max=1).sum() < target else (low, middle)
    return (scores * 2**high).clamp(max=1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1), (19, 67), (5, 1100)])
def test_norms_and_gather(variant, dtype, shape):
    matrix = window(variant, *shape, dtype)
    chosen, scale = torch.randperm(shape[0])[:11].to(variant.device), torch.rand(min(11, shape[0])).to(variant.device)
    for rows, truth in ((Rows(matrix.contiguous()), matrix.double()), (Rows(matrix, chosen), matrix[chosen].double())):
        norms = sampling.row_norms(variant.backend, rows)
        torch.testing.assert_close(norms.double(), truth.norm(dim=1), rtol=1e-5, atol=0)
    gathered = sampling.gather_rows(variant.backend, Rows(matrix, chosen), scale)
    assert torch.equal(gathered, (matrix[chosen].float() * scale[:, None]).to(dtype))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_norm_is_zero_or_not_finite_only_if_its_row_is(variant):
    matrix = torch.zeros(6, 70, device=variant.device)
    matrix[1:, 33] = torch.tensor([1e-30, -1e30, math.inf, math.nan, 3.0])
    norms = sampling.row_norms(variant.backend, Rows(matrix))
    torch.testing.assert_close(norms, matrix[:, 33].abs(), rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize("case", SCORES)
@pytest.mark.parametrize(("ratio", "offset"), [(0.31, 0), (0.5, CERTAIN - 1), (0.9, 12345678)])
def test_draw(variant, case, ratio, offset):
    scores = SCORES[case]().to(variant.device)
    target = ratio * len(scores)
    chosen, scale, drawn, probabilities = (
        each.cpu() for each in sampling.draw(variant.backend, scores, target, offset)
    )
    expected = keep_probabilities(scores, target)
    torch.testing.assert_close(probabilities.double(), expected, rtol=1e-6, atol=1e-9)
    assert len(chosen) == len(chosen.unique()) == math.ceil(target)
    assert abs(drawn - expected.sum()) < 1 + 1e-5
    torch.testing.assert_close(scale[:drawn], 1 / probabilities[chosen[:drawn]])
    assert scale[:drawn].isfinite().all()
    assert not scale[drawn:].any()
    assert set((probabilities == 1).nonzero().flatten().tolist()) <= set(chosen[:drawn].tolist())


def variance(scores, probabilities):
    """Over that of the gradient itself."""
    squares, p = scores.double().cpu().square(), probabilities.double().cpu()
    return float(torch.where(p > 0, (1 / p - 1) * squares, 0).sum() / squares.sum())


@pytest.mark.parametrize("case", ["uneven", "equal", "mostly-zero", "tiny"])
def test_a_draw_keeps_its_share_of_the_live_items_or_as_many_more_as_its_budget_needs(variant, case):
    scores = SCORES[case]().to(variant.device)
    live = int(scores.count_nonzero())
    for share, budget in ((0.5, 99.0), (1e-3, 99.0), (0.1, 0.025), (0.1, 0.0)):
        chosen, scale, drawn, p = sampling.draw(variant.backend, scores, share, 12345678, budget=budget)
        count = max(1, share * live) if budget > 1 else float(p.sum())
        torch.testing.assert_close(p.double().cpu(), keep_probabilities(scores, count), rtol=1e-4, atol=1e-9)
        assert budget > 1 or variance(scores, p) == pytest.approx(budget, rel=1e-4)
        assert abs(drawn - count) < 1 + 1e-5
        torch.testing.assert_close(scale[:drawn], 1 / p[chosen[:drawn]])


@compiled
def test_backends_draw_the_same(variant):
    scores, factors, survivors = torch.rand(2100) ** 3, torch.rand(2100), torch.tensor(5)
    draws = [
        sampling.draw(backend, scores.to(on), 700.5, 3 << 30, factors=factors.to(on), survivors=(survivors.to(on), 6))
        for backend, on in ((variant.backend, variant.device), (Backend("reference"), "cpu"))
    ]
    torch.testing.assert_close(*draws, check_device=False)
    expected = keep_probabilities(scores.double() * factors, 700.5 * 5 / 6)
    torch.testing.assert_close(draws[1].probabilities, expected.float())


@each_backend
def test_each_item_is_drawn_as_often_as_its_probability_says(variant):
    scores, offsets = torch.tensor([5.0, 0, 0.3, 1, 40, 2, 0.9], device=variant.device), 32
    counts = torch.zeros(7, dtype=torch.float64)
    for step in range(offsets):
        draw = sampling.draw(variant.backend, scores, 2.6, step * CERTAIN // offsets)
        counts[draw.chosen[: draw.drawn].cpu()] += 1
    assert (counts - offsets * keep_probabilities(scores, 2.6)).abs().max() < 1


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_score_that_is_not_finite_is_never_lost(variant, bad):
    scores = torch.tensor([1, 2, 3, bad], device=variant.device)
    assert sampling.draw(variant.backend, scores, 0.5, 7, budget=0.1).scale.isnan().all()
    draw = sampling.draw(variant.backend, scores, 1.5, 7)
    assert draw.scale.isnan().all()
    assert (draw.chosen.tolist(), int(draw.drawn)) == ([0, 1], 2)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("slots", "drawn", "widths"), [(1, 0, (3, 1)), (45, 37, (130, 67)), (530, 520, (8, 32))])
def test_gathered_product(variant, dtype, slots, drawn, widths):
    left, right = (
        Rows(window(variant, slots + 9, width, dtype), torch.randperm(slots + 9)[:slots].to(variant.device))
        for width in widths
    )
    scale = ((1 + torch.rand(slots)) * (torch.arange(slots) < drawn)).to(variant.device)
    product = sampling.gathered_product(variant.backend, left, right, scale)
    truth = (left.matrix[left.chosen].double().T * scale) @ right.matrix[right.chosen].double()
    assert product.dtype is dtype
    assert (product - truth).norm() <= DTYPES[dtype] * truth.norm()


@compiled
def test_bad_jobs_are_refused(variant):
    backend, matrix = variant.backend, torch.ones(4, 6, device=variant.device)
    with pytest.raises(ValueError, match="no dense rows"):
        sampling.row_norms(backend, Rows(matrix.T))
    with pytest.raises(TypeError, match="float64"):
        sampling.row_norms(backend, Rows(matrix.double()))
    with pytest.raises(ValueError, match="the scale has shape"):
        sampling.gather_rows(backend, Rows(matrix), matrix[0])
    with pytest.raises(ValueError, match="cannot draw 7 of 6"):
        sampling.draw(backend, matrix[0], 7, 0)
    with pytest.raises(ValueError, match="a share of 2 within"):
        sampling.draw(backend, matrix[0], 2, 0, budget=0.1)


@on("cpp-avx512", "cpp-avx2", "cpp-portable", "reference")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("zeros", "target"), [(0, 40), (0, 11.5), (3, 40), (25, 20), (25, 7.25), (40, 5), (0, 0.25), (25, 0.25)]
)
def test_thinning_rows_is_the_draw_and_the_gathers_in_one(variant, dtype, zeros, target):
    budget = 0.5 if target < 1 else None
    grad, inputs = torch.randn(40, 37).to(dtype), sampling.Rows(torch.randn(90, 21).to(dtype), torch.randperm(90)[:40])
    grad[torch.randperm(40)[:zeros]], scores, backend = 0, torch.empty(40), variant.backend
    live, packed, factors = sampling.thin_rows(backend, grad, inputs, target, 12345, scores, budget=budget)
    norms = [sampling.row_norms(backend, side) for side in (sampling.Rows(grad), inputs)]
    torch.testing.assert_close(scores, norms[0] * norms[1])
    if zeros < 6:
        assert live is packed is None
    else:
        assert torch.equal(live, norms[0].nonzero()[:, 0])
        assert torch.equal(packed, grad[live])
    if zeros < 6 and target == 40:
        assert factors is None
        return
    draw = sampling.draw(backend, norms[0], target, 12345, factors=norms[1], budget=budget)
    chosen, scale = draw.chosen[: draw.drawn], draw.scale[: draw.drawn]
    torch.testing.assert_close(factors[0], (grad[chosen] * scale[:, None]).to(dtype))
    assert torch.equal(factors[1], inputs.matrix[inputs.chosen[chosen]])
