"""What torch lets a program do to a running optimizer works, or is refused by name with nothing changed."""

import collections
import copy
import re

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

import altopt
from tests.optim.cases import CASES, each_optimizer
from tests.training import (
    assert_finite,
    assert_identical,
    give_gradients,
    parameters,
    params_of,
    relative_error,
    snapshot,
    through_a_file,
    train,
)

MOMENTS = ("exp_avg", "exp_avg_sq")
RESETS = {
    "in place": lambda state, key: state[key].zero_(),
    "zeros like it": lambda state, key: state.update({key: torch.zeros_like(state[key])}),
    "float zeros": lambda state, key: state.update({key: torch.zeros(state[key].shape)}),
    "masked": lambda state, key: state[key].mul_(torch.arange(64) % 3 == 0),
    "rows": lambda state, key: state[key][5:70].fill_(0),
}


@pytest.mark.parametrize("reset", RESETS.values(), ids=RESETS)
def test_zeroing_8_bit_moments_works_as_in_torch(reset):
    def run(cls):
        optimizer = cls(params := parameters((128, 64)), weight_decay=0.0)
        for step in range(21):
            for key in MOMENTS if step == 20 else ():
                reset(optimizer.state[params[0]], key)
            params[0].grad = torch.randn(128, 64, generator=torch.Generator().manual_seed(step))
            params[0].grad[64:] *= step < 20
            before = params[0].detach().clone()
            optimizer.step()
        return [params[0].detach() - before]

    assert relative_error(run(altopt.AdamW8bit), run(torch.optim.AdamW)) < 0.07


EDITS = {
    "deleted": lambda value: KeyError,
    "none": lambda value: None,
    "text": lambda value: "3",
    "zero": lambda value: 0,
    "float tensor": lambda value: torch.as_tensor(value).double(),
    "zeroed": lambda value: torch.as_tensor(value) * 0,
    "strided": lambda value: torch.stack([torch.as_tensor(value)] * 2, -1)[..., 0],
    "longer": lambda value: torch.as_tensor(value).flatten().repeat(2),
}


@each_optimizer
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_any_edit_of_any_key_works_or_is_refused_by_name(build, edit):
    trained = build()
    train(trained, 2)
    for slot in trained.slots():
        for key in trained.state[slot.param]:
            optimizer = copy.deepcopy(trained)
            train(optimizer, [2])  # So that it has a plan to keep.
            state = optimizer.state[params_of(optimizer)[slot.position]]
            state[key] = edit(state[key])
            if state[key] is KeyError:
                del state[key]
            before = copy.deepcopy([[param.detach() for param in params_of(optimizer)], state])
            try:
                train(optimizer, [3])
            except ValueError as error:
                assert slot.name in str(error), key  # noqa: PT017
                assert key.removesuffix("_absmax") in str(error)  # noqa: PT017
                assert_identical([params_of(optimizer), state], before)
            else:
                assert_finite(optimizer)
                build().load_state_dict(through_a_file(optimizer.state_dict()))


def test_scaled_codes_are_not_taken_for_values():
    optimizer = altopt.AdamW8bit(params := parameters((128, 64)))
    train(optimizer, 2)
    optimizer.state[params[0]]["exp_avg"] = 0.5 * optimizer.state[params[0]]["exp_avg"]
    with pytest.raises(ValueError, match=r"coded exp_avg of parameter 0 .* scale exp_avg_absmax"):
        optimizer.step()


def test_state_that_two_parameters_share_is_refused():
    optimizer = altopt.AdamW8bit(params := parameters((8,), (8,)))
    train(optimizer, 1)
    optimizer.state[params[1]]["exp_avg"] = optimizer.state[params[0]]["exp_avg"]
    with pytest.raises(ValueError, match=r"exp_avg of parameter 0 .* exp_avg of parameter 1 .* share memory"):
        optimizer.step()


@each_optimizer
def test_the_users_own_keys_are_kept(build):
    optimizer, twin = build(), build()
    train(optimizer, 1)
    optimizer.state["note"], optimizer.state[params_of(optimizer)[0]]["average"] = 1, torch.ones(2)
    train(optimizer, 1)
    twin.load_state_dict(through_a_file(optimizer.state_dict()))
    assert (twin.state["note"], twin.state[params_of(twin)[0]]["average"].tolist()) == (1, [1, 1])


@pytest.mark.parametrize("name", ["galore_adamw_8bit", "galore_residual", "scaled_adamw"])
@pytest.mark.parametrize("widths", [(32, 8), (8, 32)], ids=str)
def test_a_width_that_is_edited_is_applied_and_saved(name, widths):
    def at_width(optimizer, bits):
        for group in optimizer.param_groups:
            group.update(state_bits=bits, min_8bit_size=100)
        return optimizer

    optimizer, exact = at_width(CASES[name](), widths[0]), at_width(CASES[name](), 32)
    train(optimizer, 2), train(exact, 2)
    assert relative_error(train(at_width(optimizer, widths[1]), [2]), train(exact, [2])) < 0.05
    assert (optimizer.state[params_of(optimizer)[0]]["exp_avg"].dtype is torch.uint8) == (widths[1] == 8)
    for bits in widths:
        at_width(CASES[name](), bits).load_state_dict(through_a_file(optimizer.state_dict()))


@pytest.mark.parametrize("name", [name for name in CASES if "sgd" not in name])
def test_a_parameter_that_grows_is_named_and_starts_afresh_without_its_state(name):
    optimizer = CASES[name]()
    train(optimizer, 3)
    slot = next(slot for slot in optimizer.slots() if slot.param.ndim == 1)
    slot.param.data, slot.param.grad = torch.zeros(12), None
    with pytest.raises(ValueError, match=f"{re.escape(slot.name)} .* delete its entry"):
        train(optimizer, 1)
    del optimizer.state[slot.param]
    assert train(optimizer, 1)[slot.position].all()


def test_a_pair_whose_rank_grows_is_stepped_at_the_new_rank():
    grown, fresh = (altopt.ScaledSGD(parameters((rank, 20), (12, rank)), 0.1) for rank in (2, 4))
    train(grown, 2)
    for param, new in zip(params_of(grown), params_of(fresh), strict=True):
        param.data, param.grad = new.detach().clone(), None
    assert_identical(train(grown, 1), train(fresh, 1))


@pytest.mark.parametrize("view", [torch.Tensor.detach, lambda tensor: tensor.detach().T], ids=["same", "transposed"])
def test_parameters_in_the_same_memory_get_both_updates(view):
    def run(cls, **options):
        (first,) = parameters((70, 70))
        return train(cls([first, nn.Parameter(view(first))], 1e-2, eps=1e-8, weight_decay=0.0, **options), 3)

    expected = run(torch.optim.AdamW)
    assert relative_error(run(altopt.GaLoreAdamW), expected) < 1e-2
    assert relative_error(run(altopt.lora.AdamW, correct_bias=True), expected) < 1e-2


def test_tied_pairs_step_one_after_the_other():
    def tied():
        a, b = parameters((4, 20), (12, 4), size=0.3)
        return [a, b, nn.Parameter(b.detach().T), nn.Parameter(a.detach().T)]

    together, apart = tied(), tied()
    give_gradients(optimizer := altopt.ScaledAdamW(together, 1e-2), 0)
    optimizer.step()
    for param, source in zip(apart, together, strict=True):
        param.grad = source.grad
    altopt.ScaledAdamW(apart[:2], 1e-2).step(), altopt.ScaledAdamW(apart[2:], 1e-2).step()
    assert_identical(together, apart)


@each_optimizer
def test_a_schedule_may_end_below_zero(build):
    optimizer = build()
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, 12, anneal_strategy="linear", cycle_momentum=False)
    for step in range(12):
        train(optimizer, [step])
        schedule.step()
    (twin := build()).load_state_dict(through_a_file(optimizer.state_dict()))
    assert twin.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"] < 0


@pytest.mark.parametrize("name", ["adamw_8bit", "galore_adamw", "scaled_adamw"])
def test_a_configurations_containers_are_saved_as_plain_values(name):
    optimizer = CASES[name](betas=collections.UserList([0.9, 0.95]), lr=torch.tensor(0.01))
    optimizer.param_groups[0]["tags"] = collections.UserDict(a=collections.deque([1]))
    train(optimizer, 1)
    group = through_a_file(optimizer.state_dict())["param_groups"][0]
    assert (group["betas"], group["tags"]) == ([0.9, 0.95], {"a": [1]})


@each_optimizer
def test_maximize_climbs_and_hints_change_nothing(build):
    hints = {"fused": True, "foreach": None, "capturable": False, "differentiable": False, "amsgrad": False}
    climbing = build(maximize=True, **hints)
    assert relative_error(train(climbing, 2), train(build(), 2, size=-1.0)) < 0.05
    (twin := build()).load_state_dict(through_a_file(climbing.state_dict()))
    assert twin.param_groups[0]["maximize"]
    twin.load_state_dict(snapshot(build()))
    assert not twin.param_groups[0]["maximize"]


@each_optimizer
@pytest.mark.parametrize("keyword", ["capturable", "differentiable", "amsgrad"])
def test_what_is_not_offered_is_refused_by_name(build, keyword):
    with pytest.raises(ValueError, match=f"{keyword}=True is not offered"):
        build(**{keyword: True})
    with pytest.raises(ValueError, match=f"{keyword}=True is not offered"):
        build().add_param_group({"params": parameters((3,)), keyword: True})


def test_an_unknown_keyword_is_refused_and_the_paged_class_pages():
    with pytest.raises(TypeError, match="'momentum'"):
        altopt.AdamW8bit(parameters((3,)), momentum=0.9)
    paged = altopt.PagedAdamW8bit(parameters((3,)), 0.5, fused=True)
    assert isinstance(paged, altopt.AdamW8bit)
    assert (paged.defaults["lr"], paged.defaults["is_paged"]) == (0.5, True)


@pytest.mark.parametrize("in_place", [True, False])
def test_zeroing_every_tensor_of_the_state_does_not_stop_a_projected_weight(in_place):
    optimizer = CASES["galore_adamw_8bit"]()
    train(optimizer, 1)
    for state in optimizer.state.values():
        tensors = {key: value for key, value in state.items() if torch.is_tensor(value)}
        state.update({key: value.zero_() if in_place else torch.zeros_like(value) for key, value in tensors.items()})
    assert all(moved.abs().mean() > 1e-3 for moved in train(optimizer, range(1, 2)))


def test_one_count_resets_all_packed_experts():
    optimizer = CASES["scaled_adamw"]()
    train(optimizer, 2)
    for state in optimizer.state.values():
        state["step"] = 0
    train(optimizer, 1)
    assert optimizer.state[params_of(optimizer)[2]]["step"].tolist() == [1, 1]


@each_optimizer
def test_a_tensor_of_ones_own_may_be_in_the_state_from_the_start(build):
    optimizer, twin = build(lr=0.0), build()
    optimizer.state["average"] = torch.ones(3)
    train(optimizer, 1)
    twin.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_identical(twin.state["average"], torch.ones(3))


def test_a_flattened_state_keeps_an_option_that_is_at_its_default():
    model, options = nn.Linear(3, 2), StateDictOptions(flatten_optimizer_state_dict=True)
    optimizer = altopt.AdamW8bit([{"params": list(model.parameters()), "maximize": False}])
    train(optimizer, 2)
    before = snapshot(optimizer)
    set_optimizer_state_dict(
        model, optimizer, get_optimizer_state_dict(model, optimizer, options=options), options=options
    )
    assert_identical(snapshot(optimizer), before)


def test_a_pair_may_be_interleaved_in_one_buffer_but_not_overlap():
    (whole,) = parameters((64, 16))
    views = [nn.Parameter(view) for view in (whole.data[:, :8].T, whole.data[:, 8:], whole.data[:, 7:15])]
    copies = [nn.Parameter(view.detach().clone()) for view in views[:2]]
    assert relative_error(train(altopt.ScaledAdamW(views[:2]), 2), train(altopt.ScaledAdamW(copies), 2)) < 1e-5
    with pytest.raises(ValueError, match="share memory"):
        train(altopt.ScaledAdamW(views[::2]), 1)
