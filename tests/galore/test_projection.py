"""The projected step, against galore-torch and against the formulas written out."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import altopt
from tests.training import assert_identical, give_gradients, gradient, parameters, relative_error, through_a_file, train

PROJ_TYPES = ["std", "reverse_std", "left", "right", "full"]


def galore(params, cls=altopt.GaLoreAdamW, **keys):
    return cls([{"params": params, "rank": 4, "update_proj_gap": 5, **keys}], lr=1e-2)


@pytest.mark.parametrize("proj_type", PROJ_TYPES)
@pytest.mark.parametrize("correct_bias", [True, False])
@pytest.mark.parametrize("size", [1e-3, 30.0])
def test_twelve_steps_follow_galore_torch(proj_type, correct_bias, size):
    def run(cls, **keys):
        group = {"params": parameters((96, 40), (40, 96), (64, 64)), "rank": 8, "update_proj_gap": 5, "scale": 0.25}
        group |= {"proj_type": proj_type, **keys}
        return train(
            cls([group], 1e-2, weight_decay=0.1, correct_bias=correct_bias, no_deprecation_warning=True), 12, size
        )

    assert (
        relative_error(run(altopt.GaLoreAdamW, refresh="svd"), run(pytest.importorskip("galore_torch").GaLoreAdamW))
        < 1e-3
    )


def residual_by_the_formula(shape, steps, sizes, limiter):
    m = v = total = 0
    last_norm = None
    for step in range(1, steps + 1):
        grad = sizes[step - 1] * gradient(shape, step - 1).double()
        basis = torch.linalg.svd(gradient(shape, 0).double())[0][:, :4]
        low_rank = basis.T @ grad
        m, v = 0.9 * m + 0.1 * low_rank, 0.999 * v + 0.001 * low_rank**2
        direction = (1 - 0.999**step) ** 0.5 / (1 - 0.9**step) * m / (v.sqrt() + 1e-6)
        outside = grad - basis @ low_rank
        residual = outside * direction.norm(dim=0) / (low_rank.norm(dim=0) + 1e-8)
        if limiter and last_norm is not None and residual.norm() > 1.01 * last_norm:
            residual *= 1.01 * last_norm / residual.norm()
        if outside.norm() > 1e-3 * grad.norm():
            last_norm = residual.norm()
        total = total - 1e-2 * 0.5 * (basis @ direction + residual)
    return total


@pytest.mark.parametrize("backend", ["reference", "cpp"])
@pytest.mark.parametrize("limiter", [True, False])
def test_the_residual_follows_its_formula_and_survives_a_zero_gradient(backend, limiter):
    sizes = [1.0, 1.0, 0.0, 5.0, 1.0, 0.1]
    group = {"params": parameters((20, 50)), "rank": 4, "scale": 0.5, "residual": True, "residual_limiter": limiter}
    optimizer = altopt.GaLoreAdamW([group], lr=1e-2, backend=backend)
    moved = sum(train(optimizer, range(step, step + 1), size)[0] for step, size in enumerate(sizes))
    assert relative_error([moved], [residual_by_the_formula((20, 50), 6, sizes, limiter)]) < 1e-4


@pytest.mark.filterwarnings("ignore:.*not finite")
@pytest.mark.parametrize("fault", ["low rank in bf16", "mostly NaN"])
def test_one_odd_gradient_does_not_throttle_the_residual(fault):
    (weight,) = parameters((200, 100), dtype=torch.bfloat16 if "bf16" in fault else torch.float32)
    optimizer = galore([weight], rank=16, residual=True, update_proj_gap=100)
    weight.grad = (torch.randn(200, 8) @ torch.randn(8, 100)).to(weight)
    if fault == "mostly NaN":
        train(optimizer, 1)
        weight.grad[1:] = torch.nan
    before = float(optimizer.state[weight].get("residual_norm", 0))
    optimizer.step()
    assert optimizer.state[weight]["residual_norm"] == before


def moved_by(optimizer, grads):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    before = [param.detach().clone() for param in params]
    for step_grads in grads:
        for param, grad in zip(params, step_grads, strict=True):
            param.grad = grad
        optimizer.step()
    return [param.detach() - old for param, old in zip(params, before, strict=True)]


@pytest.mark.parametrize("keys", [{}, {"proj_type": "full"}, {"residual": True}])
@pytest.mark.parametrize("shape", [(3, 12, 20), (3, 20, 12)])
def test_a_stack_is_projected_expert_by_expert(shape, keys):
    grads = [gradient(shape, step) for step in range(7)]
    grads[0][1] = grads[5][2] = 0  # These experts' refreshes wait, and the others' do not.
    stacked = moved_by(galore(parameters(shape), **keys), [[grad] for grad in grads])
    apart = moved_by(galore(parameters(*[shape[1:]] * 3), **keys), grads)
    assert relative_error(stacked, apart) < 1e-5


@pytest.mark.parametrize(
    ("shape", "keys", "layout"),
    [
        ((16, 5, 3, 3), {}, torch.contiguous_format),
        ((16, 5, 3, 3), {"residual": True}, torch.channels_last),
        ((16, 5, 3), {"convolution": True}, torch.contiguous_format),
    ],
)
def test_a_convolution_is_its_outputs_by_everything_else(shape, keys, layout):
    grads = [gradient(shape, step) for step in range(7)]
    (kernel,) = parameters(shape)
    kernel.data = kernel.data.contiguous(memory_format=layout)
    moved = moved_by(galore([kernel], **keys), [[grad.contiguous(memory_format=layout)] for grad in grads])
    flat = galore(parameters((16, kernel[0].numel())), **keys)
    assert relative_error(moved, moved_by(flat, [[grad.flatten(1)] for grad in grads])) < 1e-5


def test_a_vector_in_a_projected_group_gets_plain_adamw():
    projected = galore(parameters((30,), (8, 8)), scale=0.25)
    assert_identical(train(projected, 3)[0], train(altopt.GaLoreAdamW(parameters((30,)), lr=1e-2), 3)[0])


def test_a_rank_alone_gets_the_defaults():
    optimizer = altopt.AdamW8bit([{"params": parameters((8, 8)), "rank": 2}])
    expected = {"update_proj_gap": 200, "scale": 1.0, "proj_type": "std", "refresh": "auto", "residual": False}
    assert expected.items() <= optimizer.param_groups[0].items()
    assert train(optimizer, 1)[0].all()


def test_a_rank_above_the_short_side_is_clamped_with_one_warning():
    groups = [{"params": parameters((6, 30), (30, 5)), "rank": 16}, {"params": parameters((4, 4)), "rank": 16}]
    with pytest.warns(altopt.AltoptWarning, match="clamped") as caught:
        optimizer = altopt.AdamW8bit(groups)
    train(optimizer, 2)
    assert len(caught) == 1
    assert [state["exp_avg"].shape[1] for state in optimizer.state.values()] == [6, 5, 4]


@pytest.mark.parametrize(
    "keys",
    [
        {"rank": 0},
        {"rank": -1},
        {"rank": 2.5},
        {"rank": None},
        {"update_proj_gap": 0},
        {"proj_type": "stdd"},
        {"refresh": "qr"},
        {"scale": float("inf")},
        {"state_bits": 16},
        {"residual": "no"},
        {"residual": True, "proj_type": "full"},
    ],
)
def test_bad_keys_are_refused_at_construction(keys):
    with pytest.raises(ValueError, match=next(iter(keys))):
        galore(parameters((8, 8)), **keys)


def test_keys_without_effect_are_reported():
    with pytest.raises(ValueError, match="did you mean 'update_proj_gap'"):
        altopt.AdamW8bit([{"params": parameters((8, 8)), "rank": 2, "update_gap": 5}])
    with pytest.raises(ValueError, match="without a 'rank'"):
        altopt.AdamW8bit([{"params": parameters((8, 8)), "scale": 1}])


@pytest.mark.parametrize("keys", [{"rank": 2}, {"proj_type": "left"}, {"residual": True}])
def test_another_projection_is_refused_in_a_checkpoint_and_in_a_live_group(keys):
    optimizer, other = galore(parameters((8, 8))), galore(parameters((8, 8)), **keys)
    train(optimizer, 1)
    with pytest.raises(ValueError, match=f"saved with {next(iter(keys))}="):
        other.load_state_dict(optimizer.state_dict())
    assert not other.state
    optimizer.param_groups[0].update(keys)
    if "residual" in keys:  # It needs nothing that the state lacks, so a live group may take it up.
        assert train(optimizer, 1)[0].all()
        assert next(iter(optimizer.state.values()))["residual_norm"] > 0
        return
    with pytest.raises(ValueError, match=r"parameter 0 .* options changed after its first step"):
        optimizer.step()


def test_a_transposed_weights_state_is_refused():
    optimizer = galore(parameters((8, 12)))
    train(optimizer, 1)
    with pytest.raises(ValueError, match="saved state of parameter 0"):
        galore(parameters((12, 8))).load_state_dict(optimizer.state_dict())


def test_matrices_that_were_flattened_after_construction_are_refused():
    optimizer = galore(parameters((8, 8), (8, 8)))
    optimizer.param_groups[0]["params"] = parameters((128,))
    with pytest.raises(ValueError, match=r"flattened.*FSDP2"):
        train(optimizer, 1)


@pytest.mark.parametrize("classes", [(altopt.GaLoreAdamW, altopt.AdamW8bit), (altopt.AdamW8bit, altopt.GaLoreAdamW)])
def test_the_two_classes_load_each_others_state(classes):
    source, target = (galore(parameters((300, 64)), cls, rank=16) for cls in classes)
    train(source, 6)
    target.load_state_dict(through_a_file(source.state_dict()))
    (state,) = target.state.values()
    assert state["exp_avg"].dtype == (torch.uint8 if classes[1] is altopt.AdamW8bit else torch.float32)
    assert relative_error(train(target, range(6, 9)), train(source, range(6, 9))) < 0.05


def test_the_memory_report_counts_what_the_state_holds():
    groups = [{"params": parameters((256, 64), (9,)), "rank": 16}, {"params": parameters((100, 50))}]
    optimizer = altopt.AdamW8bit(groups)
    report = optimizer.memory_report()
    train(optimizer, 1)
    tensors = [value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]
    assert report.state_bytes == sum(tensor.nbytes for tensor in tensors)
    assert (report.projected_tensors, report.tensors, report.projected_weights) == (1, 3, 16384)
    assert (report.weights, report.adamw_bytes) == (21393, 8 * 21393)
    assert "16,384 of 21,393 weights" in str(report)


@pytest.mark.parametrize("keys", [{"rank": 16}, {"rank": 16, "residual": True}, {"rank": 16, "proj_type": "full"}, {}])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_steady_step_allocates_nothing_of_a_weights_size(keys, transposed):
    params = parameters((1024, 768), (768, 1024))
    for param in params if transposed else ():
        param.data = param.data.mT.contiguous().mT
    optimizer = altopt.AdamW8bit([{"params": params, **keys}])
    train(optimizer, 1)
    give_gradients(optimizer, 1)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        optimizer.step()
    assert 0 < max(event.cpu_memory_usage for event in trace.events()) < params[0].nbytes / 4
