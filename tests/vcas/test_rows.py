"""What every stand-in for a linear layer shares."""

import math

import pytest
import torch

from altopt.models.rows import as_autocast_would, live_rows
from tests.variants import on


@on("reference", "cpp-avx512", "cpp-avx2", "cpp-portable")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@torch.no_grad()
def test_only_rows_of_zeros_are_left_out(variant, dtype):
    grad = torch.zeros(2, 5, 37, dtype=dtype)
    grad[0, 1, 0], grad[0, 2, 36], grad[1, 0, 17], grad[1, 3, 5], grad[1, 4] = 1, -2, 1e-7, math.nan, -0.0
    x, weight = torch.randn(5, 2, 3).to(dtype).transpose(0, 1), torch.randn(37, 3).to(dtype)
    rows = live_rows(grad, 3, variant.name)
    assert rows.chosen.tolist() == [1, 2, 5, 8]
    torch.testing.assert_close(rows.times(weight), grad @ weight, equal_nan=True)
    torch.testing.assert_close(rows.values.T @ rows.of(x), grad.flatten(0, 1).T @ x.flatten(0, 1), equal_nan=True)
    none = live_rows(torch.zeros_like(grad), 3, variant.name)
    assert torch.equal(none.times(weight), torch.zeros_like(x))
    assert torch.equal(none.values.T @ none.of(x), torch.zeros_like(weight))


def test_all_rows_stay_where_leaving_some_out_would_not_pay_or_be_right():
    grad = torch.eye(8)[:, :2]
    assert live_rows(grad, 3).chosen is None  # A second derivative may follow.
    with torch.no_grad():
        assert live_rows(grad, 3).chosen is not None
        for each in (torch.eye(8)[:, :7], grad.double(), grad.to("meta")):
            assert live_rows(each, 3).chosen is None
        assert torch.equal(torch.vmap(lambda each: live_rows(each, 3).values)(grad[None])[0], grad)


def test_operands_are_cast_as_by_autocast():
    operands = [torch.ones(1, dtype=each) for each in (torch.float32, torch.float16, torch.float64, torch.int64)]
    assert as_autocast_would(*operands)[0] is operands[0]
    with torch.autocast("cpu", torch.bfloat16):
        *cast, bias = as_autocast_would(*operands, None)
    assert ([each.dtype for each in cast], bias) == ([torch.bfloat16] * 2 + [torch.float64, torch.int64], None)
