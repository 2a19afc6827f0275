"""Whole steps of the other methods, on the model and the smaller batch of test_gpu_recommended.py."""

from functools import partial

import pytest

import altopt
from benchmarks import gpu_workloads as work
from benchmarks.gpu_training import RATE, add_adapters, measure, record


def galore(model, backend, toy, **keys):
    return work.steady_galore(altopt.galore_param_groups(model, **work.galore_keys(toy, **keys)), backend, toy, lr=RATE)


def galore_in_backward(model, backend, toy):
    optimizer = galore(model, backend, toy, residual=True)
    altopt.step_in_backward(optimizer)
    return optimizer


def adamw_8bit(model, backend, toy):
    return work.adamw_8bit(model.parameters(), backend, toy, lr=RATE)


def muon(model, backend, toy):
    return altopt.Muon(altopt.muon_param_groups(model), lr=RATE, state_bits=4, backend=backend)


def scaled_lora(model, backend, toy):
    groups = altopt.lora_param_groups(add_adapters(model))
    return altopt.ScaledAdamW(groups, lr=RATE, optimizer_reg=1e-2, backend=backend)


METHODS = {
    "residual": partial(galore, residual=True),
    "residual-in-backward": galore_in_backward,
    "galore": galore,
    "8bit-adamw": adamw_8bit,
    "4bit-muon": muon,
    "scaled-lora": scaled_lora,
}


def record_steps(record_property, method, backend, toy, device, steps):
    build = partial(method, backend=backend, toy=toy)
    record(record_property, "altopt", measure(build, toy, device, tokens=2048, steps=1 if toy else steps, clip=False))


@pytest.mark.gpu(stage="training")
@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_training_step(record_property, toy, device, backend, method):
    record_steps(record_property, method, backend, toy, device, steps=9)


@pytest.mark.gpu(stage="refresh")
def test_training_step_that_refreshes(record_property, toy, device, backend):
    """Every projected matrix, from its whole gradient."""
    record_steps(record_property, partial(galore, residual=True, update_proj_gap=1), backend, toy, device, steps=1)
