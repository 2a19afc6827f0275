"""Muon's update, its groups and its state."""

import math

import pytest
import torch
import transformers as hf
from torch import nn

import altopt
from altopt.muon import step as muon_step
from tests.memory import allocator_peak
from tests.training import (
    assert_finite,
    assert_identical,
    gradient,
    parameters,
    params_of,
    relative_error,
    snapshot,
    through_a_file,
    train,
)
from tests.variants import each_backend

SHAPES = [(48, 20), (20, 64), (33, 33), (33, 33), (30, 41), (1, 50), (50, 1)]
each_width = pytest.mark.parametrize("bits", [32, 8, 4])


def oracle(shapes, steps, lr=0.02, weight_decay=0.1, momentum=0.95, nesterov=True, ns_steps=5, **options):
    """How far each weight moves by the definition, in fp64. Three dimensions are a stack, and four a convolution."""
    a, b, c = options.get("ns_coefficients", (3.4445, -4.775, 2.0315))
    moved = []
    for position, start in enumerate(parameters(*shapes)):
        weight, m = start.detach().double(), 0.0
        for step in range(steps):
            grad = gradient(start.shape, step, position).double()
            m = momentum * m + (1 - momentum) * grad
            x = (1 - momentum) * grad + momentum * m if nesterov else m
            x = x.flatten(1) if x.ndim == 4 else x
            x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=options.get("eps", 1e-7))
            for _ in range(ns_steps):
                gram = x @ x.mT
                x = a * x + (b * gram + c * gram @ gram) @ x
            rows, columns = x.shape[-2:]
            matches = options.get("adjust_lr_fn") == "match_rms_adamw"
            gain = 0.2 * math.sqrt(max(rows, columns)) if matches else math.sqrt(max(1, rows / columns))
            weight = weight * (1 - lr * weight_decay) - lr * gain * x.reshape(weight.shape)
        moved.append(weight - start.detach())
    return moved


def assert_each_within(moved, expected, tolerance):
    assert max(relative_error([own], [wanted]) for own, wanted in zip(moved, expected, strict=True)) < tolerance


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "momentum": 0.8},
        {"adjust_lr_fn": "match_rms_adamw", "weight_decay": 5.0},
        {"weight_decay": 50.0},
        {"eps": 10.0},
        {"ns_coefficients": (1.875, -1.25, 0.375), "ns_steps": 10},
        *({"ns_steps": steps} for steps in (0, 1, 4)),
    ],
    ids=str,
)
def test_ten_steps_follow_the_definition(options):
    shapes = [*SHAPES, (5, 9, 22), (3, 16, 32), (12, 4, 3, 3)]
    optimizer = altopt.Muon(parameters(*shapes), **{"lr": 0.02, "state_bits": 32} | options)
    assert_each_within(train(optimizer, 10), oracle(shapes, 10, **options), 1e-4)


def test_large_matrices_whose_squares_are_taken_in_strips_follow_the_definition():
    shapes = [(200, 450), (620, 301), (400, 400)]
    assert_each_within(train(altopt.Muon(parameters(*shapes), 0.02, state_bits=32), 3), oracle(shapes, 3), 1e-4)


@pytest.mark.parametrize("ns_dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("adjust_lr_fn", [None, "match_rms_adamw"])
def test_ten_steps_follow_torchs_muon(ns_dtype, adjust_lr_fn):
    ours = altopt.Muon(parameters(*SHAPES), adjust_lr_fn=adjust_lr_fn, state_bits=32, ns_dtype=ns_dtype)
    theirs = torch.optim.Muon(parameters(*SHAPES), adjust_lr_fn=adjust_lr_fn)
    assert_each_within(train(ours, 10), train(theirs, 10), 0.1)


@pytest.mark.parametrize(("bits", "tolerance"), [(8, 0.05), (4, 0.4)])
def test_codes_only_add_noise(bits, tolerance):
    assert_each_within(
        train(altopt.Muon(parameters(*SHAPES), 0.02, state_bits=bits), 10), oracle(SHAPES, 10), tolerance
    )


@pytest.mark.parametrize("bits", [8, 4])
def test_small_entries_of_the_momentum_build_up_and_fade_without_bias(bits):
    (weight,) = parameters((256, 64))
    optimizer, twin = altopt.Muon([weight], ns_steps=0, state_bits=bits), altopt.Muon([weight], state_bits=32)
    for small, steps, expected in ((0.02, 80, 0.02), (0.0, 14, 0.01)):
        weight.grad = torch.full(weight.shape, small).index_fill_(1, torch.tensor([0]), 1.0)
        for _ in range(steps):
            optimizer.step()
        twin.load_state_dict(optimizer.state_dict())
        assert twin.state[weight]["momentum_buffer"][:, 1:].mean() == pytest.approx(expected, rel=0.1)


@each_width
def test_batches_and_runs_of_experts_change_nothing(bits, monkeypatch):
    shapes = [(20, 30)] * 3 + [(70, 6, 10), (5, 16, 32)]
    expected = train(
        altopt.Muon(parameters(*shapes, dtype=torch.bfloat16), 0.1, state_bits=bits, ns_dtype="float32"), 3
    )
    monkeypatch.setattr(muon_step, "_BATCH_VALUES_ON_CPU", 1200)
    moved = train(altopt.Muon(parameters(*shapes, dtype=torch.bfloat16), 0.1, state_bits=bits, ns_dtype="float32"), 3)
    assert_each_within(moved, expected, 1e-3)


@each_backend
@each_width
@pytest.mark.filterwarnings("ignore:.*too large")
@pytest.mark.parametrize("ns_dtype", [torch.float32, torch.bfloat16])
def test_awkward_gradients_leave_finite_weights(variant, bits, ns_dtype):
    grad = gradient((16, 40), 0)
    grads = [
        0 * grad,
        grad[:, :1] * grad[:1],
        grad[:1],
        1e-30 * grad,
        1e30 * grad,
        torch.stack([grad, 0 * grad])[:, 1:],
    ]
    params = parameters(*(each.shape for each in grads), device=variant.device)
    optimizer = altopt.Muon(params, weight_decay=0.0, state_bits=bits, ns_dtype=ns_dtype, backend=variant.name)
    before = snapshot(optimizer)["weights"]
    for param, each in zip(params, grads, strict=True):
        param.grad = each.to(param)
    for _ in range(3):
        optimizer.step()
    assert_finite(optimizer)
    assert torch.equal(params[0], before[0])
    assert torch.equal(params[-1][1], before[-1][1])
    assert all((param - old).norm() < 0.02 for param, old in zip(params, before, strict=True))


@pytest.mark.parametrize("size", [2.0**-80, 2.0**62])
def test_the_update_does_not_depend_on_the_gradients_size(size):
    """The squares of the first underflow, and the sum of the second's overflows."""

    def run(size):
        return train(altopt.Muon(parameters((200, 90), (3, 50, 30)), 0.02, momentum=0.0, eps=0.0), 2, size)

    assert_each_within(run(size), run(1.0), 1e-4)


def test_vectors_and_other_groups_get_8_bit_adamw():
    matrix, table, vector = parameters((8, 8), (70, 61), (5000,))
    muon = altopt.Muon([{"params": [matrix, vector]}, {"params": [table], "use_muon": False, "betas": (0.8, 0.9)}])
    matrix, table, vector = parameters((8, 8), (70, 61), (5000,))
    adamw = altopt.AdamW8bit([{"params": [matrix, vector]}, {"params": [table], "betas": (0.8, 0.9)}], weight_decay=0.1)
    assert_identical(train(muon, 4)[1:], train(adamw, 4)[1:])


def test_groups_share_a_batch_only_while_their_iterations_agree():
    shapes = [(20, 30)] * 2
    optimizer = altopt.Muon([{"params": [each]} for each in parameters(*shapes)], 0.02, state_bits=32.0)
    start = snapshot(optimizer)
    assert_each_within(train(optimizer, 2), oracle(shapes, 2), 1e-4)
    for param, weight in zip(params_of(optimizer), start["weights"], strict=True):
        param.data.copy_(weight)
        optimizer.state[param]["momentum_buffer"].zero_()
    optimizer.param_groups[1]["eps"] = 10.0
    assert_each_within(train(optimizer, 2), [oracle(shapes, 2)[0], oracle(shapes, 2, eps=10.0)[1]], 1e-4)


def test_a_schedule_cycles_the_momentum_as_it_does_torchs():
    def run(optimizer):
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=8, base_momentum=0.1)
        return [each for step in range(6) for each in (train(optimizer, range(step, step + 1)), schedule.step())[0]]

    assert_each_within(
        run(altopt.Muon(parameters((20, 48)), state_bits=32)), run(torch.optim.Muon(parameters((20, 48)))), 0.1
    )


@pytest.mark.parametrize(("bits", "share"), [(32, 0.5), (8, 0.127), (4, 0.0704)])
def test_the_size_of_the_state(bits, share):
    optimizer = altopt.Muon(params := parameters((128, 352)), state_bits=bits)
    train(optimizer, 1)
    held = sum(value.nbytes for value in optimizer.state[params[0]].values() if torch.is_tensor(value))
    assert held / (2 * params[0].nbytes) == pytest.approx(share, abs=1e-3)


@pytest.mark.parametrize("shape", [(256, 256), (700, 200), (8, 128, 64)])
def test_a_step_takes_three_copies_of_a_batch(shape, monkeypatch):
    monkeypatch.setattr(muon_step, "_BATCH_VALUES_ON_CPU", 1 << 14)
    optimizer = altopt.Muon(parameters(*[shape] * 3), state_bits=4)
    train(optimizer, 1)
    batch = 4 * max(1 << 14, math.prod(shape[-2:]))
    assert 2 * batch < allocator_peak(optimizer.step) < 3.1 * batch
    assert muon_step.scratch_bytes(optimizer.slots()) == 3 * batch


@each_width
@pytest.mark.parametrize("saved_bits", [32, 8, 4])
@pytest.mark.parametrize("route", ["checkpoint", "option"])
def test_any_width_takes_over_from_any_other(bits, saved_bits, route):
    def momenta(optimizer):
        wide = altopt.Muon(params_of(optimizer), state_bits=32)
        wide.load_state_dict(through_a_file(optimizer.state_dict()))
        return [state["momentum_buffer"] for state in wide.state.values()]

    saved = altopt.Muon(params := parameters((48, 20), (20, 33), (3, 5, 6), (4, 2, 3, 3)), state_bits=saved_bits)
    train(saved, 3)
    expected, optimizer = momenta(saved), altopt.Muon(params, state_bits=bits)
    if route == "option":
        (optimizer := saved).param_groups[0]["state_bits"] = bits
    else:
        optimizer.load_state_dict(through_a_file(saved.state_dict()))
    assert_each_within(momenta(optimizer), expected, {32: 1e-7, 8: 0.03, 4: 0.2}[bits])
    train(optimizer, 1)
    rows = [state["momentum_buffer"][0].nbytes for state in optimizer.state.values()]
    assert rows[:2] == {32: [80, 132], 8: [20, 33], 4: [10, 33]}[bits]  # Rows of an odd length keep 8 bits.


@pytest.mark.parametrize(
    "bad",
    [
        *({"state_bits": bits} for bits in (16, 2, "8", None)),
        {"momentum": 1.0},
        {"ns_steps": 100},
        {"ns_steps": 2.5},
        {"ns_coefficients": (1, 2)},
        {"ns_coefficients": (1, 2, math.nan)},
        {"ns_dtype": torch.float16},
        {"adjust_lr_fn": "rms"},
        {"eps": -1},
    ],
    ids=str,
)
def test_a_bad_option_is_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        altopt.Muon(parameters((4, 4)), **bad)


@pytest.mark.parametrize("key", [{"embeddings": "fp32"}, {"is_paged": True}, {"percentile_clipping": 5}], ids=str)
def test_other_optimizers_options_are_not_ignored(key):
    with pytest.raises(ValueError, match=f"Muon does not offer {next(iter(key))}"):
        altopt.Muon([{"params": parameters((8, 8)), **key}])


def test_a_matrix_cannot_change_its_rule_with_its_state_in_place():
    optimizer = altopt.Muon(parameters((8, 8)))
    train(optimizer, 1)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="use_muon"):
        altopt.Muon([{"params": parameters((8, 8)), "use_muon": False}]).load_state_dict(optimizer.state_dict())
    optimizer.param_groups[0]["use_muon"] = False
    with pytest.raises(ValueError, match="start afresh"):
        optimizer.step()
    assert_identical(snapshot(optimizer)["weights"], before["weights"])


def test_the_groups_orthogonalise_what_galore_projects():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = hf.MixtralForCausalLM(hf.MixtralConfig(**sizes, vocab_size=40, num_key_value_heads=2))
    others, matrices = altopt.muon_param_groups(model, lr=0.5)
    assert [others["param_names"], matrices["param_names"]] == [
        each["param_names"] for each in altopt.galore_param_groups(model)
    ]
    assert (others["use_muon"], matrices["lr"], matrices["adjust_lr_fn"]) == (False, 0.5, "match_rms_adamw")
    with pytest.raises(ValueError, match="nothing to orthogonalise"):
        altopt.muon_param_groups(model, "no_such_layer")


@pytest.mark.parametrize("kind", ["Conv1D", "convolution"])
def test_a_layer_moves_as_the_linear_one_that_it_stands_for(kind):
    def moved(layer, grad):
        optimizer = altopt.Muon(altopt.muon_param_groups(nn.Sequential(layer), "0", adjust_lr_fn=None), weight_decay=0)
        layer.weight.data.zero_()
        layer.weight.grad = grad
        optimizer.step()
        return layer.weight.detach()

    grad = gradient((40, 12), 0)
    if kind == "Conv1D":
        found = moved(hf.pytorch_utils.Conv1D(40, 12), grad.T).T
    else:
        found = moved(nn.Conv1d(4, 40, 3), grad.view(40, 4, 3)).flatten(1)
    assert_each_within([found], [moved(nn.Linear(12, 40), grad)], 1e-4)
