"""Clear errors, before anything changes."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import altopt.vcas
from altopt.vcas import VcasModelProcessor, VcasSampleArguments, VcasSampleScheme
from tests.vcas import models


class Normed(models.Block):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(models.TOKENS)


def untouched(model):
    return not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("cal_var_m", 1),
        ("cal_var_m", 2.5),
        ("cal_var_freq", 0),
        ("act_var_tau", -1),
        ("w_var_tau", float("nan")),
        ("w_ratio_mul", 0),
        ("param_sample_ratio", 1.5),
        ("act_sched_decay", "0.6"),
    ],
)
def test_arguments(name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        VcasSampleArguments(**{name: value})


@pytest.mark.parametrize("name", ["act", "weight"])
@pytest.mark.parametrize("value", [0, -0.5, 1.01, float("nan"), "0.5", [0.5] * 3])
def test_ratios(name, value):
    scheme = altopt.vcas.apply(models.Stack())
    with pytest.raises(ValueError, match=name):
        scheme.set_ratios(**{"act": 0.5, "weight": 0.5, name: value})
    assert set(scheme.act_ratio_sched + scheme.w_ratio_list) == {1}


def test_ratios_that_grow_towards_the_input():
    with pytest.raises(ValueError, match="towards the input"):
        altopt.vcas.apply(models.Stack()).set_ratios(act=[0.9, 0.5])


def test_no_blocks():
    with pytest.raises(ValueError, match=r"no blocks found.*pass block_class"):
        altopt.vcas.apply(nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2)))
    with pytest.raises(ValueError, match=r"no blocks found.*holds no Normed"):
        altopt.vcas.apply(models.Stack(), block_class=Normed)
    with pytest.raises(ValueError, match=r"no nn\.Linear"):
        altopt.vcas.apply(models.Stack(), block_class=nn.LayerNorm)
    with pytest.raises(TypeError, match="block_class"):
        altopt.vcas.apply(models.Stack(), block_class="Block")


def test_applying_twice():
    model, other, scheme = models.Stack(), models.Stack(), VcasSampleScheme()
    VcasModelProcessor(model, models.Block, scheme).process()
    with pytest.raises(RuntimeError, match="already applied to this model"):
        altopt.vcas.apply(model)
    with pytest.raises(RuntimeError, match="scheme of its own"):
        VcasModelProcessor(other, models.Block, scheme).process()
    assert untouched(other)
    scheme.remove()
    assert len(altopt.vcas.apply(model).w_ratio_list) == 4
    with pytest.raises(RuntimeError, match="not applied"):
        scheme.set_ratios(act=0.5)


def test_batch_norm_in_training():
    model, loss = models.own(block=Normed)
    with pytest.raises(ValueError, match=r"blocks\.0\.norm is a batch norm in training"):
        altopt.vcas.apply(model)
    assert untouched(model)
    altopt.vcas.apply(model.eval()).set_ratios(act=0.5)
    loss().backward()
    model.train()
    with pytest.raises(ValueError, match="not independent"):
        loss()
    assert model.blocks[0].norm.num_batches_tracked == 0


def test_a_block_that_returns_something_else():
    class Keyed(models.Block):
        def forward(self, x):
            return {"hidden": super().forward(x)}

    model, loss = models.own(block=Keyed, call=lambda block, x: block(x)["hidden"])
    altopt.vcas.apply(model).set_ratios(act=0.5)
    with pytest.raises(TypeError, match=r"blocks\.0 returned a dict"):
        loss()


def test_a_second_derivative():
    model, loss = models.own()
    scheme = altopt.vcas.apply(model)
    scheme.set_ratios(weight=0.5)
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(loss(), model.stem.weight, create_graph=True)
    scheme.sample = False
    assert torch.autograd.grad(loss(), model.stem.weight, create_graph=True)[0].requires_grad


def test_a_probe_with_nothing_to_measure():
    model, loss = models.own()
    model.blocks.requires_grad_(False)
    with pytest.raises(ValueError, match="frozen"):
        altopt.vcas.apply(model).adapt(lambda _: loss(), range(2))


def test_a_probe_out_of_order():
    scheme = altopt.vcas.apply(models.Stack())
    with pytest.raises(RuntimeError, match="at least two batches"):
        scheme.calculate()
    with pytest.raises(RuntimeError, match="calculate"):
        scheme.update()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"algorithm": "adamw"}, "not the state dict"),
        ({"format_version": 4}, "format version 4"),
        ({"w_ratio_list": [0.5] * 3}, "the model needs 4"),
        ({"s": 0.0}, "saved s"),
        ({"probes": -1}, "saved probes"),
        ({"generator": torch.zeros(3)}, "generator"),
        ({"more": 1}, "keys"),
    ],
)
def test_saved_state(change, message):
    scheme = altopt.vcas.apply(models.Stack())
    with pytest.raises(ValueError, match=message):
        scheme.load_state_dict(scheme.state_dict() | {"act_ratio_sched": [0.5, 0.5]} | change)
    assert scheme.act_ratio_sched == [1, 1]


def test_importing_does_not_load_transformers():
    code = "import sys; from altopt.vcas import *; assert not {'transformers', 'triton'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
