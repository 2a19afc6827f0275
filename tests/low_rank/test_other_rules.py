"""The projection wraps any rule, and `scale="auto"` makes up for a projected update's smaller size."""

import functools

import pytest
import torch

import altopt
from altopt.low_rank.rule import Projected
from altopt.low_rank.step import Directions
from altopt.optim.optimizer import RuleOptimizer
from altopt.optim.sgd import SgdRule
from altopt.optim.state import Count
from tests.low_rank.models import both_ways, galore, run
from tests.training import parameters, relative_error, train


class Gradients(Directions):
    def layout(self, slot, shape):
        return {"step": Count()}

    def plan(self, plan, parts):
        for part in parts:
            plan.call(torch.Tensor.copy_, part.direction, part.grad)


class ProjectedSGD(RuleOptimizer):
    _algorithm = "projected_sgd"

    def __init__(self, params, lr, weight_decay=0.0):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "stochastic_rounding": True})

    def _make_rules(self):
        return [Projected(Gradients()), SgdRule()]


def test_sgd_in_the_projection_moves_along_the_gradients_best_approximation():
    (weight,) = parameters((30, 20))
    [moved] = train(ProjectedSGD([{"params": [weight], "rank": 4, "refresh": "svd"}], lr=0.5), 1)
    left, values, right = torch.linalg.svd(weight.grad, full_matrices=False)
    torch.testing.assert_close(moved, -0.5 * (left[:, :4] * values[:4]) @ right[:4])


def test_it_takes_the_low_rank_pass_as_galore_does():
    optimizer = functools.partial(galore, kind=ProjectedSGD)
    assert relative_error(*both_ways(functools.partial(run, steps=7), make_optimizer=optimizer)) < 1e-3


@pytest.mark.parametrize("proj_type", ["std", "reverse_std", "full"])
@pytest.mark.parametrize("backend", ["cpp", "reference"])
def test_the_automatic_scale_makes_up_for_what_each_matrixs_update_loses_and_half_as_much_again(proj_type, backend):
    def sizes(**keys):
        params = parameters((96, 32), (16, 64), (3, 40, 24))
        optimizer = altopt.GaLoreAdamW([{"params": params, **keys}], eps=0, weight_decay=0, backend=backend)
        return torch.stack([moved.norm() for moved in train(optimizer, 1)])

    plain, automatic = (sizes(rank=4, scale=scale, proj_type=proj_type) for scale in (1, "auto"))
    torch.testing.assert_close(automatic - plain, 1.5 * (sizes() - plain), rtol=0.15, atol=0)


def test_the_scale_may_change_between_steps():
    def moved(*scales):
        optimizer = altopt.GaLoreAdamW([{"params": parameters((64, 16)), "rank": 4}])
        for step, scale in enumerate(scales):
            optimizer.param_groups[0]["scale"] = scale
            last = train(optimizer, [step])
        return last

    assert relative_error(moved(1, 1, "auto", 3, "auto"), moved(1, 1, 2.5, 3, 2.5)) < 1e-4
