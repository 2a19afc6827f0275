"""A scheme's state of every format version, which each later version must open and continue from.

Never rewrite one of a released version.
"""

import copy
import io
from pathlib import Path

import pytest
import torch

import altopt.vcas
from tests.training import assert_identical, relative_error
from tests.vcas.test_adaptive import adaptive, always_pays, run


@always_pays
@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_scheme_opens_whole_and_continues_as_it_did(version):
    stored = torch.load(Path(__file__).parent / f"checkpoints/format-{version}.pt", weights_only=True)
    model, scheme = adaptive()
    if version == 1:
        scheme.remove()
        scheme = altopt.vcas.apply(model)
    scheme.load_state_dict(stored["scheme"])
    assert_identical(scheme.state_dict(), stored["scheme"])
    assert relative_error(run(model, range(5, 9)), stored["gradients"]) < 1e-4


@always_pays
@pytest.mark.parametrize("copied", [False, True])
def test_a_model_that_release_0_1_0_pickled_with_its_scheme_goes_on_sampling(copied):
    stored = torch.load(Path(__file__).parent / "checkpoints/pickled-model.pt", weights_only=True)
    both = torch.load(io.BytesIO(stored["pickle"].numpy().tobytes()), weights_only=False)
    model, scheme = copy.deepcopy(both) if copied else both
    assert relative_error([grad for grad in run(model, range(5, 9)) if grad is not None], stored["gradients"]) < 1e-4
    scheme.remove()
    assert not any("forward" in vars(module) for module in model.modules())
