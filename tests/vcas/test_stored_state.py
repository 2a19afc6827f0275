"""A scheme's state of every format version, which each later version must open and continue from.

Never rewrite one of a released version.
"""

import copy
import io
from pathlib import Path

import pytest
import torch

import altopt.vcas
from altopt.vcas import curves
from tests.training import assert_identical, relative_error
from tests.vcas.test_adaptive import adaptive, always_pays, run


def stored_file(name):
    return torch.load(Path(__file__).parent / f"checkpoints/{name}.pt", weights_only=True)


@always_pays
@pytest.mark.parametrize("version", [1, 3])
def test_a_stored_scheme_opens_whole_and_continues_as_it_did(version):
    stored = stored_file(f"format-{version}")
    model, scheme = adaptive()
    if version == 1:
        scheme.remove()
        scheme = altopt.vcas.apply(model)
    scheme.load_state_dict(stored["scheme"])
    assert_identical(scheme.state_dict(), stored["scheme"])
    assert relative_error(run(model, range(5, 9)), stored["gradients"]) < 1e-4


def assert_goes_on_from_format_2(model, scheme, stored_gradients):
    """Its ratios were shares of all rows. The converted curves ask for as many, and the draws keep to the budget."""
    table = scheme.state_dict()["controller"]["table"][len(scheme.act_ratio_sched) :]
    rows = torch.tensor(curves.least_ratios(table, scheme.args.w_var_tau)) * table[:, curves.LIVE]
    assert table[:, curves.LIVE].max() < 0.7
    assert rows.tolist() == pytest.approx(scheme.w_ratio_list, abs=1 / curves.RATIOS)
    exact, ours = (
        [grad for grad in run(each, range(5, 9)) if grad is not None] for each in (copy.deepcopy(model), model)
    )
    assert 1e-3 < relative_error(ours, exact) ** 2 < 0.1
    assert 1e-3 < relative_error(stored_gradients, exact) ** 2 < 0.1


@always_pays
def test_the_curves_of_format_2_are_converted_and_all_else_is_as_it_was():
    stored, (model, scheme) = stored_file("format-2"), adaptive()
    scheme.load_state_dict(old := stored["scheme"])

    def without_curves(state):
        tables = {key: state["controller"][key] for key in ("table", "sent")}
        facts = {key: each[:, : curves.VARIANCE.start] for key, each in tables.items() if each is not None}
        return state | {"format_version": None, "controller": state["controller"] | facts}

    assert_identical(without_curves(scheme.state_dict()), without_curves(old))
    assert_goes_on_from_format_2(model, scheme, stored["gradients"])


@always_pays
@pytest.mark.parametrize("copied", [False, True])
def test_a_model_that_release_0_1_0_pickled_with_its_scheme_goes_on_sampling(copied):
    stored = stored_file("pickled-model")
    both = torch.load(io.BytesIO(stored["pickle"].numpy().tobytes()), weights_only=False)
    model, scheme = copy.deepcopy(both) if copied else both
    assert_goes_on_from_format_2(model, scheme, stored["gradients"])
    scheme.remove()
    assert not any("forward" in vars(module) for module in model.modules())
