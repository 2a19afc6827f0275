"""What a user sets in a group, or through bitsandbytes, is applied or refused."""

import copy
import types

import pytest
import torch

import altopt
from tests.optim.cases import CASES, each_optimizer
from tests.training import assert_identical, parameters, params_of, snapshot, through_a_file, train


@each_optimizer
def test_another_algorithm_is_refused_in_a_new_group_and_in_a_live_one(build):
    optimizer = build()
    with pytest.raises(ValueError, match="algorithm='lion'"):
        optimizer.add_param_group({"params": parameters((3,)), "algorithm": "lion"})
    optimizer.param_groups[0]["algorithm"] = "lion"
    with pytest.raises(ValueError, match="algorithm='lion'"):
        train(optimizer, 1)


@pytest.mark.parametrize("name", CASES)
def test_adamw_is_accepted_only_where_the_group_gets_it(name):
    optimizer, group = CASES[name](), {"params": [("table", *parameters((9, 9)))], "algorithm": "adamw"}
    if name.startswith(("scaled", "lora_sgd")):
        with pytest.raises(ValueError, match="algorithm='adamw'"):
            optimizer.add_param_group(group)
    else:
        optimizer.add_param_group(group)
        train(optimizer, 1)
        assert "exp_avg_sq" in optimizer.state_dict()["state"][len(params_of(optimizer)) - 1]


def test_muon_reads_the_algorithm_as_use_muon():
    def run(*keys):
        groups = [{"params": [param], **each} for param, each in zip(parameters((8, 6), (6, 8)), keys, strict=True)]
        train(optimizer := altopt.Muon(groups), 2)
        return snapshot(optimizer)

    assert_identical(run({"algorithm": "muon"}, {"algorithm": "adamw"}), run({}, {"use_muon": False}))
    with pytest.raises(ValueError, match="use_muon=True"):
        run({}, {"algorithm": "adamw", "use_muon": True})


@each_optimizer
@pytest.mark.parametrize(("key", "meant"), [("weight_deacy", "weight_decay"), ("LR", "lr"), ("learning_rate", "lr")])
def test_a_misspelt_key_is_refused(build, key, meant):
    optimizer = build()
    with pytest.raises(ValueError, match=f"'{key}'.*did you mean '{meant}'"):
        optimizer.add_param_group({"params": parameters((3,)), key: 0.0})
    assert len(optimizer.param_groups) == len(build().param_groups)


@each_optimizer
def test_keys_that_schedulers_and_users_add_are_not_taken_for_misspelt_ones(build):
    keys = ("name", "names", "param_name", "lr_scale", "weight_decay_mult", "max_momentum", "initial_lr", "layer_decay")
    build().add_param_group({"params": [("bias", *parameters((3,)))], **dict.fromkeys(keys, 1)})


def test_args_set_the_width_as_in_bitsandbytes_and_what_is_not_offered_is_refused():
    optimizer = altopt.AdamW8bit(parameters((3,)), args=types.SimpleNamespace(optim_bits=32, max_unorm=0.0))
    assert optimizer.param_groups[0]["state_bits"] == 32
    for key in ("max_unorm", "skip_zeros"):
        with pytest.raises(ValueError, match=key):
            altopt.AdamW8bit(parameters((3,)), args=types.SimpleNamespace(**{key: 1}))


@pytest.fixture
def manager(monkeypatch):
    cls = pytest.importorskip("bitsandbytes").optim.GlobalOptimManager
    monkeypatch.setattr(cls, "_instance", None)
    return cls.get_instance()


def widths(optimizer):
    states = [optimizer.state[param] for param in params_of(optimizer)]
    return [8 * state.get("exp_avg", state.get("momentum_buffer")).itemsize for state in states]


@pytest.mark.parametrize("cls", [altopt.AdamW8bit, altopt.Muon])
def test_a_stable_embedding_keeps_fp32_state_in_copies_and_checkpoints_too(manager, cls):
    table = pytest.importorskip("bitsandbytes").nn.StableEmbedding(128, 64)
    train(optimizer := cls([table.weight, *parameters((128, 64))]), 1)
    twin, resumed = copy.deepcopy(optimizer), cls(copy.deepcopy(params_of(optimizer)))
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    for each in (optimizer, twin, resumed):
        train(each, 1)
        assert widths(each) == [32, 8]
        assert_identical(snapshot(each), snapshot(optimizer))


def test_a_later_override_converts_the_moments_of_a_run_and_of_a_checkpoint(manager):
    train(optimizer := altopt.AdamW8bit(params := parameters((128, 64), (128, 64))), 2)
    state = through_a_file(optimizer.state_dict())
    manager.override_config(params[1], "optim_bits", 32)
    train(optimizer, 1)
    assert widths(optimizer) == [8, 32]
    optimizer.load_state_dict(state)
    assert widths(optimizer) == [8, 32]


@pytest.mark.parametrize(("key", "value"), [("lr", 0.5), ("skip_zeros", True), ("optim_bits", 4)])
def test_any_other_override_is_refused_before_a_weight_moves(manager, key, value):
    train(optimizer := altopt.AdamW8bit(params := parameters((3,), (4,))), 1)
    manager.override_config(params[1], key, value)
    before = copy.deepcopy(params)
    with pytest.raises(ValueError, match=f"sets {key}={value} for parameter 1"):
        optimizer.step()
    assert_identical(params, before)
    assert optimizer.state_dict()["state"][1]["step"] == 1


@each_optimizer
def test_a_real_first_step_with_zero_gradients_at_rate_zero_counts(build):
    optimizer = build(lr=0.0)
    for param in params_of(optimizer):
        param.grad = torch.zeros_like(param)
    optimizer.step()
    assert optimizer.state[params_of(optimizer)[-1]]["step"] == 1
