"""The job that we recommend, `altopt.prepare(model, lr)`: its values, then its speed and memory beside the peers'."""

import copy
import statistics

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import altopt
from benchmarks.agreement import errors
from benchmarks.gpu_training import RATE, add_adapters, batch, llama, measure, record, train_step

TOLERANCE = 3e-2  # That of `altopt check` for GaLore in bf16.


@pytest.mark.gpu(stage="recommended-values")
def test_it_agrees_with_the_oracle(record_property, toy, device, backend):
    """Two blocks at full width take two steady steps and a refresh, each from the oracle's weights and state."""
    models = [llama(toy, device, num_hidden_layers=1 if toy else 2) for _ in range(2)]
    # At this rate, rounding a weight to bf16 does not drown its update.
    ours, oracle = (
        altopt.prepare(model, 1e-2, backend=name, update_proj_gap=3, **{"rank": 8} if toy else {})
        for model, name in zip(models, (backend, "reference"), strict=True)
    )

    @sdpa_kernel(SDPBackend.MATH)  # The fused kernels' gradients differ from run to run.
    def update_of(model, optimizer, ids):
        matrices = [param.detach() for param in model.parameters() if param.ndim == 2]
        before = [matrix.float() for matrix in matrices]
        train_step(model, optimizer, ids)
        return [matrix - old for matrix, old in zip(matrices, before, strict=True)]

    update_of(models[1], oracle, batch(toy, device, 2048))  # Adam's first update is a sign, which rounding flips.
    worst = []
    for step in ("first steady step", "second steady step", "refresh"):
        models[0].load_state_dict(models[1].state_dict())
        ours.load_state_dict(copy.deepcopy(oracle.state_dict()))
        ids = batch(toy, device, 2048)
        error, _ = errors(update_of(models[0], ours, ids), update_of(models[1], oracle, ids))
        record_property(f"relative error: {step}", error)
        worst.append(error)
    assert ours.backend == backend
    assert all(error <= TOLERANCE for error in worst)


def fused_adamw(model):
    return torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], lr=RATE, fused=True)


@pytest.mark.gpu(stage="recommended")
@pytest.mark.parametrize("tokens", [2048, 8192])
def test_speed_and_memory(side_by_side, record_property, toy, device, tokens):
    """The gap between refreshes is the number of timed steps, so exactly one of those refreshes every matrix."""
    steps = 3 if toy else 25
    builders = {
        "altopt": lambda model: altopt.prepare(model, RATE, update_proj_gap=steps, **{"rank": 8} if toy else {}),
        "fused AdamW": fused_adamw,
        "LoRA": lambda model: fused_adamw(add_adapters(model)),
    }
    seconds = {}
    for name, build in builders.items():
        cost = measure(build, toy, device, tokens=tokens, steps=steps, clip=True)
        record(record_property, name, cost)
        seconds[name] = cost.seconds
    record_property("slowest ms: altopt", 1e3 * max(seconds["altopt"]))
    if tokens == 8192:  # With fewer, the host sets the pace.
        ratio = statistics.median(seconds["altopt"]) / statistics.median(seconds["fused AdamW"])
        side_by_side.bar("a steady step / AdamW's", ratio, at_most=0.8)
