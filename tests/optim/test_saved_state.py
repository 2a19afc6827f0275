"""Checkpoints: resuming, and refusing what does not fit."""

import numpy as np
import pytest
import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

from altopt.optim.saved_groups import FORMAT_VERSION
from tests.optim.cases import each_optimizer
from tests.training import assert_identical, params_of, relative_error, snapshot, through_a_file, train
from tests.variants import on

pytestmark = each_optimizer


def resumed(optimizer, fresh):
    for new, old in zip(params_of(fresh), params_of(optimizer), strict=True):
        new.data.copy_(old)
    fresh.load_state_dict(through_a_file(optimizer.state_dict()))
    return fresh


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("stop", [0, 2, 3])
def test_a_run_resumes_bit_for_bit_across_a_refresh(build, dtype, stop):
    optimizer = build(dtype)
    train(optimizer, stop)
    twin = resumed(optimizer, build(dtype, lr=0.5))
    train(optimizer, range(stop, 7))
    train(twin, range(stop, 7))
    assert_identical(snapshot(twin), snapshot(optimizer))


@on("reference", "triton", "cuda")
def test_a_checkpoint_moves_between_backends(build, variant):
    optimizer = build(backend="cpp")
    train(optimizer, 1)
    twin = resumed(optimizer, build(device=variant.device, backend=variant.name))
    assert relative_error(train(twin, range(1, 2)), train(optimizer, range(1, 2))) < 1e-3
    assert twin.backend == variant.name


def test_numpy_options_are_saved_as_plain_values(build):
    optimizer = build(lr=np.float64(0.25))
    optimizer.param_groups[0]["schedule"] = (np.int64(3), np.float32(0.5))
    group = through_a_file(optimizer.state_dict())["param_groups"][0]
    assert (group["lr"], group["schedule"]) == (0.25, (3, 0.5))


def test_loading_shares_no_memory_with_the_checkpoint(build):
    optimizer, twin = build(), build()
    train(optimizer, 1)
    before = snapshot(optimizer)
    twin.load_state_dict(optimizer.state_dict())
    train(twin, 1)
    assert_identical(snapshot(optimizer), before)


def test_state_dict_hooks_run(build):
    optimizer, calls = build(), []
    optimizer.register_state_dict_post_hook(lambda _, state: state | {"extra": 1})
    optimizer.register_load_state_dict_pre_hook(lambda _, state: calls.append(state["extra"]))
    optimizer.register_load_state_dict_post_hook(lambda _: calls.append("loaded"))
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == [1, "loaded"]


def _last(state):
    return [entry for entry in state["state"].values() if entry.get("exp_avg", torch.ones(1)).ndim][-1]


MOMENT_SPOILERS = {
    "exp_avg .* of shape": lambda state: _last(state).update(exp_avg=_last(state)["exp_avg"][1:]),
    "exp_avg .*float16": lambda state: _last(state).update(exp_avg=_last(state)["exp_avg"].half()),
    "not finite": lambda state: _last(state)["exp_avg"].fill_(float("nan")),
    "negative": lambda state: _last(state)["exp_avg_sq"].fill_(-1),
}
SPOILERS = MOMENT_SPOILERS | {
    "format version": lambda state: state["param_groups"][-1].update(format_version=FORMAT_VERSION + 1),
    "is for 'lion'": lambda state: state["param_groups"][-1].update(algorithm="lion"),
    "groups of": lambda state: state["param_groups"][-1]["params"].pop(),
    "in no group": lambda state: state["state"].update({99: {}}),
    "needs the keys": lambda state: state.pop("state"),
    "lr must be": lambda state: state["param_groups"][-1].update(lr=float("inf")),
    "has the keys": lambda state: _last(state).update(momentum=0),
    "step": lambda state: _last(state).update(step=-1),
}


@pytest.mark.parametrize("cause", SPOILERS)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(build, cause):
    source, optimizer = build(lr=0.5), build()
    train(source, 2)
    train(optimizer, 1)
    state, before = through_a_file(source.state_dict()), snapshot(optimizer)
    if cause in MOMENT_SPOILERS and "exp_avg" not in _last(state):
        pytest.skip("SGD has no moments")
    SPOILERS[cause](state)
    with pytest.raises(ValueError, match=cause):
        optimizer.load_state_dict(state)
    assert_identical(snapshot(optimizer), before)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_full_state_dict_loads_even_if_it_has_no_tensor(build):
    optimizer, twin, full = build(), build(), StateDictOptions(full_state_dict=True)
    train(optimizer, 2)
    models = (torch.nn.ParameterList(params_of(each)) for each in (optimizer, twin))
    state = get_optimizer_state_dict(next(models), optimizer, options=full)
    set_optimizer_state_dict(next(models), twin, state, options=full)
    assert_identical(twin.state_dict()["state"], optimizer.state_dict()["state"])


def test_another_optimizers_state_is_refused(build):
    optimizer = build()
    foreign = torch.optim.AdamW([{"params": group["params"]} for group in optimizer.param_groups])
    train(foreign, 1)
    with pytest.raises(ValueError, match=r"not saved by altopt.*load_foreign_state"):
        optimizer.load_state_dict(foreign.state_dict())
    assert not optimizer.state
