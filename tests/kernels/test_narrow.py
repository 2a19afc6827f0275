"""The codes of narrow weights on every backend, against the oracle and bitsandbytes."""

import math

import pytest
import torch

from altopt.kernels.backends import Backend
from altopt.kernels.narrow.spec import BITS, NF4, Codes, decode, encode
from tests.variants import Variant, compiled

ORACLE = Variant("reference", torch.device("cpu"))


def amid(filler, like, device):
    """A misaligned copy, and the two neighbours that a stray write would replace."""
    whole = torch.full((like.numel() + 2,), filler, dtype=like.dtype, device=device)
    return whole[1:-1].view(like.shape).copy_(like), whole[:: like.numel() + 1]


def encoded(variant, values, bits):
    empty = Codes.empty(*values.shape, bits, values.dtype, values.device)
    (packed, beside_codes), (scales, beside_scales) = (amid(77, each, variant.device) for each in empty)
    encode(variant.backend, amid(math.nan, values, variant.device)[0], Codes(packed, scales))
    assert [*beside_codes, *beside_scales] == [77] * 4
    return Codes(packed.cpu(), scales.cpu())


def decoded(variant, codes, like, gain=1.0):
    values, beside = amid(math.nan, like * math.nan, variant.device)
    decode(variant.backend, Codes(*(each.to(variant.device) for each in codes)), gain, values)
    assert beside.isnan().all()
    return values.cpu()


def awkward(height, width):
    """It has a row of zeros, an outlier, and a row too small for its scale's reciprocal."""
    values = 0.02 * torch.randn(height, width)
    values[0], values[1, -1], values[2] = 0, -300.0, 1e-39
    return values


@compiled
@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_backend_has_the_oracles_codes_and_values(variant, bits, dtype):
    for shape in ((4, 1), (35, 129), (4, 192)):
        values = awkward(*shape).to(dtype)
        codes, right = encoded(variant, values, bits), encoded(ORACLE, values, bits)
        assert all(map(torch.equal, codes, right))
        for like in (values, values.float()):
            assert torch.equal(decoded(variant, codes, like, 0.9), decoded(ORACLE, codes, like, 0.9))


def test_four_bits_are_those_of_bitsandbytes(variant):
    functional = pytest.importorskip("bitsandbytes.functional")
    values = torch.cat([awkward(9, 192)[:2], torch.randn(20, 192)]).bfloat16()
    theirs, state = functional.quantize_4bit(values, blocksize=64, quant_type="nf4")
    codes = encoded(variant, values, 4)
    assert torch.equal(codes.packed.flatten(), theirs.flatten())
    assert torch.equal(codes.scales.flatten().float(), state.absmax)
    torch.testing.assert_close(decoded(variant, codes, values), functional.dequantize_4bit(theirs, state))


@pytest.mark.parametrize(("bits", "largest_gap"), [(4, NF4[1] - NF4[0]), (8, 1 / 127)])
def test_a_value_is_within_half_a_gap_of_its_own_blocks_scale(bits, largest_gap):
    values = awkward(6, 150)
    codes = encoded(ORACLE, values, bits)
    bounds = codes.scales.repeat_interleave(64, 1)[:, :150] * largest_gap * 0.5001 + 1e-38
    assert ((decoded(ORACLE, codes, values) - values).abs() <= bounds).all()
    assert codes.scales[1, 1] < 1 < codes.scales[1, 2]


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        (torch.zeros(70, 3).T, ValueError, "not contiguous"),
        (torch.zeros(4, 70), ValueError, "the codes has shape"),
        (torch.zeros(3, 70).half(), TypeError, "the scales is torch.float32"),
    ],
)
def test_a_job_is_checked(values, error, message):
    with pytest.raises(error, match=message):
        encode(Backend("reference"), values, Codes.empty(3, 70, 4, torch.float32, values.device))
