"""The optimizers' interface: pairing, options, and saved state."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn

import altopt
from tests.lora.oracle import Oracle, copies, error, give_gradients, make_pair, same
from tests.training import assert_identical, snapshot, through_a_file, train

SCALED = pytest.mark.parametrize("optimizer_class", [altopt.ScaledAdamW, altopt.ScaledSGD])
RESEARCH = {altopt.ScaledAdamW: altopt.AdamWr, altopt.ScaledSGD: altopt.SGDr}
BETAS = (0.9, 0.999)
DEFAULTS = {
    altopt.ScaledAdamW: {"damping": 3.0, "betas": BETAS, "eps": 1e-10, "correct_bias": True},
    altopt.AdamWr: {"damping": 1e-6, "betas": BETAS, "eps": 1e-6, "correct_bias": False},
    altopt.ScaledSGD: {"damping": 1.0},
    altopt.SGDr: {"damping": 1e-6},
}


def named(pair, layer="x"):
    return [(f"{layer}.lora_A.weight", pair[0]), (f"{layer}.lora_B.weight", pair[1])]


def two_layers_of_experts():
    """Two layers of three experts, as pairs and in the order of a bare list."""
    pairs = [make_pair(2, 9, 7) for _ in range(3)] + [make_pair(3, 7, 5) for _ in range(3)]
    return pairs, [pair[side] for layer in (pairs[:3], pairs[3:]) for side in (0, 1) for pair in layer]


def assert_steps_as_pairs(optimizer, pairs):
    oracles = [Oracle(*pair, 0.01, **DEFAULTS[type(optimizer)]) for pair in pairs]
    for pair, oracle in zip(pairs, oracles, strict=True):
        give_gradients(pair)
        oracle.step(*(factor.grad for factor in pair))
    optimizer.step()
    for pair, oracle in zip(pairs, oracles, strict=True):
        assert max(map(error, pair, oracle.factors)) < 1e-5


@pytest.mark.parametrize("optimizer_class", DEFAULTS)
def test_each_class_steps_with_its_own_defaults(optimizer_class):
    """B starts at zero and the gradients are small, so that the damping and `eps` both show."""
    pair = make_pair(3, b_scale=0.0)
    optimizer, oracle = optimizer_class(pair, 0.01), Oracle(*pair, 0.01, **DEFAULTS[optimizer_class])
    for _ in range(2):
        for factor in pair:
            factor.grad = 1e-7 * torch.randn_like(factor)
        optimizer.step(), oracle.step(*(factor.grad for factor in pair))
    assert max(map(error, pair, oracle.factors)) < 1e-5


def test_the_research_classes_differ_only_in_their_defaults():
    defaults = [(name, each.default) for name, each in inspect.signature(altopt.AdamWr).parameters.items()]
    expected = {"lr": 1e-3, "betas": BETAS, "eps": 1e-6, "correct_bias": False, "optimizer_reg": 1e-6}
    assert defaults[1:8] == [*expected.items(), ("weight_decay", 0.0), ("number_experts", None)]
    options = {"weight_decay": 0.5, "number_experts": 1, "stochastic_rounding": False, "maximize": True}
    adams = {"betas": (0.5, 0.6), "eps": 0.1, "correct_bias": False, "simultaneous": True, "state_bits": 8}
    for safe, research, plain, own in (
        (altopt.ScaledAdamW, altopt.AdamWr, altopt.lora.AdamW, adams),
        (altopt.ScaledSGD, altopt.SGDr, altopt.lora.SGD, {}),
    ):
        assert list(inspect.signature(safe).parameters) == list(inspect.signature(research).parameters)
        built = safe(make_pair(2), 0.1, optimizer_reg=0.3, backend="reference", **options, **own)
        assert built.defaults.items() >= (options | own | {"lr": 0.1, "optimizer_reg": 0.3}).items()
        assert built.backend_choice == "reference"
        different = plain(make_pair(2), 0.1).defaults.items() - research(make_pair(2), 0.1).defaults.items()
        assert [key for key, _ in different] == ["algorithm"]


@pytest.mark.parametrize("classes", [*RESEARCH.items(), (altopt.AdamWr, altopt.ScaledAdamW)])
def test_a_checkpoint_brings_the_defaults_that_it_was_made_under(classes):
    pair = make_pair(3, b_scale=0.0)
    train(saved := classes[1](pair, 0.01), 1, 1e-5)
    resumed = classes[0](copies(pair), 0.01)
    resumed.load_state_dict(through_a_file(saved.state_dict()))
    assert_identical(train(resumed, range(1, 3), 1e-5), train(saved, range(1, 3), 1e-5))


@pytest.mark.parametrize("optimizer_class", DEFAULTS)
@pytest.mark.parametrize("source", ["argument", "class before", "class after", "instance"])
def test_a_bare_list_pairs_by_position(optimizer_class, source, monkeypatch):
    pairs, flat = two_layers_of_experts()
    if source in ("argument", "class before"):
        monkeypatch.setattr(optimizer_class, "number_experts", 5 if source == "argument" else 3)
    optimizer = optimizer_class(flat, 0.01, number_experts=3 if source == "argument" else None)
    if source in ("class after", "instance"):
        monkeypatch.setattr(optimizer if source == "instance" else optimizer_class, "number_experts", 3)
    assert_steps_as_pairs(optimizer, pairs)


@SCALED
def test_the_research_classes_attribute_counts_for_the_safe_ones(optimizer_class, monkeypatch):
    pairs, flat = two_layers_of_experts()
    monkeypatch.setattr(RESEARCH[optimizer_class], "number_experts", 3)
    assert_steps_as_pairs(optimizer_class(flat, 0.01), pairs)


@SCALED
def test_names_pair_in_any_order_and_across_groups(optimizer_class):
    pairs = [make_pair(3), make_pair(3)]
    (a0, b0), (a1, b1) = named(pairs[0], "0"), named(pairs[1], "1")
    assert_steps_as_pairs(optimizer_class([{"params": [b1, a0]}, {"params": [a1, b0]}], 0.01), pairs)


def test_a_bare_list_that_does_not_pair_is_refused_as_soon_as_that_is_known():
    _, flat = two_layers_of_experts()
    both = r"parameter 0 \(shape \(2, 9\)\) and parameter 1 \(shape \(2, 9\)\) do not pair"
    with pytest.raises(ValueError, match=both):
        altopt.ScaledAdamW(flat, number_experts=1)
    optimizer, before = altopt.ScaledAdamW(flat), copies(flat)
    give_gradients(flat)
    with pytest.raises(ValueError, match=both):
        optimizer.step()
    assert same(flat, before)
    assert not optimizer.state


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        (
            lambda: named([make_pair(3)[0], make_pair(4)[1]]),
            "'x.lora_A.weight'.* and .*'x.lora_B.weight'.* do not pair",
        ),
        (lambda: named(make_pair(3))[1:], "has no partner 'x.lora_A.weight'"),
        (lambda: named(make_pair(3)) + named(make_pair(3)), "two parameters are named"),
        (lambda: named(make_pair(257)), "rank 257"),
        (lambda: nn.Linear(3, 4).named_parameters(), "no LoRA pair"),
        (lambda: make_pair(3)[:1], "no LoRA pair"),
        (lambda: make_pair(3) + make_pair(3)[:1], "parameter 2 .* is left over"),
        (lambda: [{"params": make_pair(3), "param_names": ["lora_A"]}], "2 params and 1 param_names"),
        (lambda: [{"params": named(make_pair(3)), "packed": {"x.lora_A.weight": 2}}], "do not pair"),
    ],
)
def test_parameters_that_do_not_pair_are_refused(params, cause):
    with pytest.raises(ValueError, match=cause):
        altopt.ScaledAdamW(params(), number_experts=1)


@pytest.mark.parametrize(
    "bad",
    [
        {"optimizer_reg": -1e-6},
        {"optimizer_reg": float("nan")},
        {"number_experts": 0},
        {"number_experts": 1.5},
        {"betas": (0.9, 1.0)},
        {"eps": -1},
        {"simultaneous": "yes"},
        {"correct_bias": 0.01},
    ],
    ids=str,
)
def test_bad_options_are_refused(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        altopt.ScaledAdamW(make_pair(2), **bad)


def test_partners_must_agree_in_damping():
    a, b = named(make_pair(3))
    optimizer = altopt.ScaledAdamW([{"params": [a]}, {"params": [b], "optimizer_reg": 0.1}])
    with pytest.raises(ValueError, match="differ in optimizer_reg"):
        train(optimizer, 1)


def test_added_groups():
    first, second, head = make_pair(3), make_pair(2), make_pair(4)
    optimizer = altopt.ScaledSGD(named(first), 0.01)
    train(optimizer, 1)
    with pytest.raises(ValueError, match="no partner"):
        optimizer.add_param_group({"params": named(second, "y")[:1]})
    optimizer.add_param_group({"params": second})
    optimizer.add_param_group({"params": head, "precondition": False})
    give_gradients(head)
    expected = [factor.detach() - 0.01 * factor.grad for factor in head]
    assert_steps_as_pairs(optimizer, [first, second])
    torch.testing.assert_close(head, expected)


@SCALED
def test_a_pair_with_a_missing_gradient_is_skipped_whole(optimizer_class):
    used, idle = make_pair(3), make_pair(3)
    optimizer, before = optimizer_class(used + idle, 0.01), copies(idle)
    give_gradients(idle[:1])
    assert_steps_as_pairs(optimizer, [used])
    assert same(idle, before)
    assert [state["step"] for state in optimizer.state_dict()["state"].values()] == [1, 1, 0, 0]
    assert list(optimizer.state) == used


@pytest.mark.parametrize("optimizer_class", [altopt.ScaledAdamW, altopt.lora.AdamW])
def test_reset_state_starts_afresh(optimizer_class):
    params = named(make_pair(3)) + named(make_pair(2, experts=(3,)), "y")
    optimizer = optimizer_class(params, correct_bias=True)
    train(optimizer, 2)
    assert all(state.keys() == {"step", "exp_avg", "exp_avg_sq"} for state in optimizer.state.values())
    optimizer.reset_state()
    fresh = optimizer_class(copy.deepcopy(params), correct_bias=True)
    assert_identical(train(optimizer, 2), train(fresh, 2))


@SCALED
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_resuming_keeps_the_damping_and_every_bit(optimizer_class, dtype):
    params = named(make_pair(3, dtype=dtype)) + named(make_pair(2, experts=(3,), dtype=dtype), "y")
    optimizer = optimizer_class(params, 0.01)
    optimizer.reg = 0.25
    train(optimizer, 2)
    resumed = optimizer_class(copy.deepcopy(params), 0.5)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    others = [resumed, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))]
    for each in (optimizer, *others):
        train(each, range(2, 4))
    for each in others:
        assert each.reg == 0.25
        assert_identical(snapshot(each), snapshot(optimizer))


def test_a_pickle_remembers_the_class_attribute(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(altopt.AdamWr, "number_experts", 3)
        saved = pickle.dumps(altopt.AdamWr(two_layers_of_experts()[1]))
    assert all(moved.any() for moved in train(pickle.loads(saved), 1))


def test_state_of_another_rank_or_algorithm_is_refused():
    optimizer = altopt.ScaledAdamW(make_pair(3))
    train(optimizer, 1)
    before = snapshot(optimizer)
    for other, cause in ((altopt.ScaledAdamW(make_pair(4)), "shape"), (altopt.lora.AdamW(make_pair(3)), "lora_adamw")):
        train(other, 1)
        with pytest.raises(ValueError, match=cause):
            optimizer.load_state_dict(other.state_dict())
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("optimizer_class", [altopt.SGDr, altopt.lora.SGD])
def test_sgd_warns_of_keywords_it_has_no_use_for(optimizer_class):
    with pytest.warns(altopt.AltoptWarning, match="betas, correct_bias"):
        optimizer_class(make_pair(2), 0.1, betas=(0.9, 0.999), correct_bias=False)
    for keyword in ("momentum", "weight_decy"):
        with pytest.raises(TypeError, match=keyword):
            optimizer_class(make_pair(2), 0.1, **{keyword: 0.9})


def test_the_baseline_takes_no_damping():
    with pytest.raises(TypeError, match="optimizer_reg"):
        altopt.lora.AdamW(make_pair(2), optimizer_reg=1e-2)


@SCALED
def test_strided_factors_and_replaced_parameters(optimizer_class):
    pair = make_pair(3)
    optimizer = optimizer_class(named(pair), 0.01)
    replaced = [nn.Parameter(factor.detach().T.contiguous().T) for factor in pair]
    optimizer.param_groups[0]["params"] = replaced
    assert_steps_as_pairs(optimizer, [replaced])
    assert not any(factor.is_contiguous() for factor in replaced)


@SCALED
@pytest.mark.parametrize("parts", [1, 2])
def test_stepping_during_backward_is_the_ordinary_step(optimizer_class, parts):
    def run(in_backward):
        torch.manual_seed(0)
        pairs, bias = [make_pair(3, 8, 8) for _ in range(3)], nn.Parameter(torch.zeros(8))
        pairs[1][0].requires_grad_(False)
        params = [("bias", bias)] + [each for index, pair in enumerate(pairs) for each in named(pair, index)]
        optimizer = optimizer_class(params, 0.01)
        if in_backward:
            altopt.step_in_backward(optimizer, parts)
        for _ in range(2):
            for _ in range(parts):
                x = torch.randn(5, 8)
                for a, b in pairs:
                    x = x + x @ a.T @ b.T
                (x + bias).square().mean().backward()
            assert all(param.grad is None for _, param in params) == in_backward
            optimizer.step()
            optimizer.zero_grad()
        return snapshot(optimizer)

    assert_identical(run(True), run(False))


def test_a_list_in_the_wrong_order_is_refused():
    with pytest.raises(ValueError, match="is B before A"):
        altopt.ScaledAdamW(make_pair(4, 64, 64)[::-1], number_experts=1)


def test_packed_experts_known_only_by_name_are_refused():
    with pytest.raises(ValueError, match="packed experts"):
        altopt.ScaledAdamW(named(make_pair(8), "mlp.experts.base_layer"))
    altopt.ScaledAdamW([{"params": named(make_pair(8), "mlp.experts.base_layer"), "packed": {}}])
