"""Loading a state whose parameters are named, into an optimizer that lists them in another way."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import altopt
from tests.training import assert_identical, gradient, parameters, snapshot, through_a_file

SHAPES = {"query": (12, 8), "value": (12, 8), "router": (4, 8), "norm": (8,)}
PROJECTED = {"rank": 2, "lr": 0.03}


def build(*groups, cls=altopt.AdamW8bit, rename=str):
    """Each group is its names in one string, with its options."""
    params = dict(zip(SHAPES, parameters(*SHAPES.values(), dtype=torch.bfloat16), strict=True))
    named = [{"params": [(rename(name), params[name]) for name in names.split()], **keys} for names, keys in groups]
    return params, cls(named, lr=0.01)


def step(params, optimizer, number):
    for at, name in enumerate(SHAPES):
        params[name].grad = gradient(SHAPES[name], number, at).bfloat16()
    optimizer.step()


def assert_continues(old, new):
    step(*old, 0)
    for name, param in old[0].items():
        new[0][name].data.copy_(param)
    new[1].load_state_dict(through_a_file(old[1].state_dict()))
    for each in (old, new):
        step(*each, 1)
    assert_identical(new[0], old[0])
    assert_identical(new[1].state_dict()["state"], old[1].state_dict()["state"])


@pytest.mark.parametrize("cls", [altopt.AdamW8bit, altopt.Muon, altopt.lora.AdamW, altopt.lora.SGD])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module._checkpoint_wrapped_module."])
def test_state_follows_the_names(cls, prefix):
    new = build(("value norm query router", {}), cls=cls, rename=lambda name: prefix + name)
    assert_continues(build(("query value router norm", {}), cls=cls), new)
    assert new[1].param_groups[0]["param_names"] == [prefix + name for name in SHAPES]


def test_pairs_follow_the_names():
    def adapters(order):
        names = [f"{layer}.lora_{side}" for layer in "qv" for side in "AB"]
        named = list(zip(names, parameters((2, 8), (6, 2), (3, 8), (6, 3)), strict=True))
        for at, (_, param) in enumerate(named):
            param.grad = gradient(param.shape, 0, at)
        return altopt.ScaledAdamW([named[at] for at in order])

    old, new = adapters([0, 1, 2, 3]), adapters([3, 0, 2, 1])
    new.load_state_dict(old.state_dict())
    old.step(), new.step()
    assert_identical(snapshot(new), snapshot(old))


@pytest.mark.parametrize(
    "groups",
    [
        [("query value router", PROJECTED), ("norm", {})],
        [("norm router", {}), ("query value", PROJECTED)],
        [("value query", PROJECTED), ("router norm", {})],
    ],
    ids=["order of groups", "a weight's group", "both"],
)
def test_the_saved_grouping_is_taken_over_so_that_a_saved_schedule_fits(groups, caplog):
    old, new = build(("norm", {}), ("query value router", PROJECTED)), build(*groups)
    held, schedules = new[1].param_groups, [torch.optim.lr_scheduler.ExponentialLR(each[1], 0.5) for each in (old, new)]
    assert_continues(old, new)
    schedules[1].load_state_dict(schedules[0].state_dict())
    assert new[1].param_groups is held
    assert [group["initial_lr"] for group in held] == schedules[1].base_lrs == [0.01, 0.03]
    assert ["rank" in group for group in held] == [False, True]
    assert "arrangement" in caplog.text


def test_muons_matrices_stay_those_of_the_checkpoint():
    others = {"use_muon": False}
    old = build(("norm", others), ("query value router", {}), cls=altopt.Muon)
    assert_continues(old, build(("query value", {}), ("router norm", others), cls=altopt.Muon))


def test_the_live_width_goes_with_the_group_that_is_most_alike():
    old, new = (
        build(("norm router", {}), ("query value", {})),
        build(("query value", {"state_bits": 32}), ("norm router", {})),
    )
    new[1].load_state_dict(old[1].state_dict())
    assert [group["state_bits"] for group in new[1].param_groups] == [8, 32]


@pytest.mark.parametrize(
    "groups", [[("query value router norm", PROJECTED)], [("query", PROJECTED), ("value router", {}), ("norm", {})]]
)
def test_the_number_of_groups_changes_only_without_a_scheduler(groups):
    old, new, scheduled = (
        build(("query value", PROJECTED), ("router norm", PROJECTED)),
        build(*groups),
        build(*groups)[1],
    )
    assert_continues(old, new)
    torch.optim.lr_scheduler.ExponentialLR(scheduled, 0.5)
    with pytest.raises(ValueError, match=r"in 2 groups, but a scheduler.*pass the optimizer"):
        scheduled.load_state_dict(old[1].state_dict())


def test_state_goes_by_position_if_no_name_is_shared():
    assert_continues(build(("query value router norm", {})), build(("query value router norm", {}), rename=str.upper))


@pytest.mark.parametrize(
    ("groups", "rename", "cause"),
    [
        ([("query value", PROJECTED), ("router norm", {})], lambda name: name.replace("value", "key"), "named 'key'"),
        ([("query value", PROJECTED), ("router norm", {})], lambda name: name.replace("value", "query"), "has 2"),
        ([("query value", PROJECTED), ("router", {})], str, "named 'norm'"),
        ([("router norm", {}), ("query value", {"rank": 3})], str, "rank=2"),
        ([("query value", {}), ("router norm", PROJECTED)], str, "rank=2"),
        ([("query value router", {"rank": 3}), ("norm", {})], str, "rank=2"),
    ],
)
def test_other_names_or_another_rank_are_refused(groups, rename, cause):
    step(*(old := build(("query value", PROJECTED), ("router norm", {}))), 0)
    step(*(new := build(*groups, rename=rename)), 0)
    before = snapshot(new[1])
    with pytest.raises(ValueError, match=cause):
        new[1].load_state_dict(old[1].state_dict())
    assert_identical(snapshot(new[1]), before)


def test_a_damaged_state_leaves_the_live_arrangement():
    step(*(old := build(("query value router norm", {}))), 0)
    optimizer, state = build(("norm router value query", {}))[1], copy.deepcopy(old[1].state_dict())
    state["state"][3]["step"], before = -1, snapshot(optimizer)
    with pytest.raises(ValueError, match="not a count"):
        optimizer.load_state_dict(state)
    assert_identical(snapshot(optimizer), before)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_is_not_reordered_twice():
    old, new = build(("query value router norm", {})), build(("value query router norm", {}))
    step(*old, 0)
    state = get_optimizer_state_dict(nn.ParameterDict(old[0]), old[1])
    set_optimizer_state_dict(nn.ParameterDict(new[0]), new[1], state)
    for name in SHAPES:
        assert_identical(new[1].state[new[0][name]], old[1].state[old[0][name]])


@pytest.mark.parametrize("backward", ["low_rank_backward", "step_in_backward"])
def test_either_backward_pass_follows_the_arrangement_that_is_loaded(backward):
    def started(projected):
        torch.manual_seed(0)
        named = list((model := nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(3)))).named_parameters())
        parts = [[each for each in named if (each[0][0] in projected) == wanted] for wanted in (False, True)]
        optimizer = altopt.AdamW8bit([{"params": parts[0]}, {"params": parts[1], "rank": 4}])
        getattr(altopt, backward)(*[model] * (backward == "low_rank_backward"), optimizer)
        return model, optimizer

    def trained(model, optimizer):
        for seed in range(2):
            model(torch.randn(8, 16, generator=torch.Generator().manual_seed(seed))).square().sum().backward()
            optimizer.step(), optimizer.zero_grad()
        return model.state_dict()

    old, new = started("01"), started("12")
    new[0].load_state_dict(trained(*old))
    new[1].load_state_dict(old[1].state_dict())
    assert_identical(trained(*new), trained(*old))
