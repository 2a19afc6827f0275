"""The unprojected update and its options."""

import types

import pytest
import torch

import altopt
from altopt.optim import staging
from tests.training import assert_identical, gradient, parameters, relative_error, snapshot, train

SHAPES = (80, 70), (33,), (4, 3, 2, 2), (), (0, 3)


def test_fp32_moments_follow_torchs_adamw():
    options = {"lr": 1e-2, "betas": (0.8, 0.99), "eps": 1e-2, "weight_decay": 1e-3}
    ours = altopt.AdamW8bit([{"params": parameters(*SHAPES), "state_bits": 32}], **options)
    assert relative_error(train(ours, 20), train(torch.optim.AdamW(parameters(*SHAPES), **options), 20)) < 1e-4


def test_8_bit_moments_stay_close_to_torchs_adamw():
    ours = altopt.AdamW8bit(parameters(*SHAPES))
    assert relative_error(train(ours, 20), train(torch.optim.AdamW(parameters(*SHAPES)), 20)) < 0.05
    assert [state["exp_avg"].dtype for state in ours.state.values()] == [torch.uint8] + [torch.float32] * 4


@pytest.mark.parametrize(("rank", "dtype"), [(31, torch.float32), (32, torch.uint8)])
def test_weights_train_on_both_sides_of_min_8bit_size(rank, dtype):
    (weight,), bias = parameters((128, 128)), torch.nn.Parameter(torch.zeros(128))
    optimizer = altopt.AdamW8bit([{"params": [weight], "rank": rank}, {"params": [bias]}], weight_decay=0.0)
    assert all((moved != 0).all() for moved in train(optimizer, 3))
    assert optimizer.state[weight]["exp_avg"].dtype == dtype


def test_the_second_moment_follows_gradients_down_beside_a_large_one():
    def late_movement(cls):
        (weight,) = parameters((4096,))
        optimizer, generator, total = cls([weight], weight_decay=0.0), torch.Generator().manual_seed(0), 0.0
        small = torch.arange(4096) % 256 != 0
        for step in range(4500):
            weight.grad = torch.where(small, torch.randn(4096, generator=generator) * (0.1 if step < 1000 else 0.01), 1)
            before = weight.detach().clone()
            optimizer.step()
            total += float((weight.detach() - before)[small].abs().mean()) * (step >= 4480)
        return total

    assert late_movement(altopt.AdamW8bit) == pytest.approx(late_movement(torch.optim.AdamW), rel=0.25)


@pytest.mark.parametrize("stochastic", [True, False])
def test_bf16_decay_is_rounded_stochastically_unless_switched_off(stochastic):
    weight = torch.nn.Parameter(torch.full((20000,), 1.0, dtype=torch.bfloat16))
    optimizer = altopt.AdamW8bit([weight], lr=1e-2, stochastic_rounding=stochastic)
    weight.grad = torch.zeros_like(weight)
    for _ in range(100):
        optimizer.step()
    assert 1 - weight.detach().double().mean() == pytest.approx(0.01 if stochastic else 0, rel=0.03)


@pytest.mark.parametrize("shape", [(700, 301), (3, 30000), (40, 30, 8, 9)])
def test_strided_weights_go_slab_by_slab_to_the_same_result(shape, monkeypatch):
    monkeypatch.setattr(staging, "_SMALLEST_SLAB", 1)
    dense, strided = (altopt.AdamW8bit(parameters(shape, dtype=torch.bfloat16)) for _ in range(2))
    (weight,) = strided.param_groups[0]["params"]
    weight.data = weight.data.mT.contiguous().mT
    train(dense, 2)
    train(strided, 2)
    assert_identical(snapshot(strided), snapshot(dense))


@pytest.mark.parametrize("keys", [{}, {"rank": 4}])
def test_percentile_clipping_scales_a_gradient_down_to_the_recorded_norms(keys):
    sizes = [1.0, 2.0, 3.0, 4.0, 1000.0, 0.0, 0.5]
    clipped = [1.0, 2.0, 2.0, 3.0, 3.0, 0.0, 0.5]  # The median of the non-zero sizes so far, rounding up.

    def run(sizes, **options):
        (weight,) = parameters((8, 8))
        optimizer = altopt.AdamW8bit([{"params": [weight], **keys}], lr=0.1, **options)
        for size in sizes:
            weight.grad = size * gradient((8, 8), 0)
            optimizer.step()
        return weight.detach()

    torch.testing.assert_close(run(sizes, percentile_clipping=50), run(clipped))
    assert not torch.allclose(run(sizes), run(clipped), atol=1e-2)


def test_percentile_clipping_forgets_after_100_steps():
    optimizer = altopt.AdamW8bit(parameters((8,)), percentile_clipping=5)
    train(optimizer, 3, size=1e6)
    train(optimizer, 100)
    assert 0 < next(iter(optimizer.state.values()))["grad_norms"].max() < 10


def test_args_override_the_arguments():
    args = types.SimpleNamespace(min_8bit_size=1, percentile_clipping=5, optim_bits=8)
    group = altopt.AdamW8bit(parameters((3,)), args=args, min_8bit_size=99).param_groups[0]
    assert (group["min_8bit_size"], group["percentile_clipping"]) == (1, 5)


def test_paging_and_optim_bits_change_nothing_on_a_cpu():
    plain, other = (
        altopt.AdamW8bit(parameters(*SHAPES)),
        altopt.GaLoreAdamW8bit(parameters(*SHAPES), optim_bits=8, is_paged=True),
    )
    assert_identical(train(other, 2), train(plain, 2))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"amsgrad": True}, "amsgrad=True is not offered"),
        ({"block_wise": False}, "block_wise=False is not offered"),
        ({"args": types.SimpleNamespace(block_wise=False)}, "not offered"),
        ({"optim_bits": 4}, "optim_bits"),
        ({"betas": (0.9, 1.0)}, r"betas\[1\]"),
        ({"betas": 0.9}, "betas"),
        ({"eps": -1e-8}, "eps"),
        ({"min_8bit_size": -1}, "min_8bit_size"),
        ({"percentile_clipping": 0}, "percentile_clipping"),
        ({"percentile_clipping": 101}, "percentile_clipping"),
    ],
)
def test_bad_arguments_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        altopt.AdamW8bit(parameters((3,)), **options)


def test_a_parameter_may_appear_only_once():
    (weight,) = parameters((3,))
    with pytest.raises(ValueError, match="more than one parameter group"):
        altopt.AdamW8bit([{"params": [weight]}, {"params": [weight]}])
    with pytest.warns(UserWarning, match="duplicate"), pytest.raises(ValueError, match="twice"):
        altopt.AdamW8bit([weight, weight])


def test_named_and_unnamed_groups_mix_and_warnings_use_the_names():
    named, unnamed = parameters((3,), (4,))
    optimizer = altopt.AdamW8bit([("encoder.bias", named)])
    optimizer.add_param_group({"params": unnamed, "lr": 0.5})
    assert train(optimizer, 1)[1].abs().mean() == pytest.approx(0.5, rel=0.01)
    named.grad[0] = float("nan")
    with pytest.warns(altopt.AltoptWarning, match="'encoder.bias'"):
        optimizer.step()
