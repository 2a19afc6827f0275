"""Each GPU backend against the oracle at Llama-7B's sizes, again and again: a race may show once in many runs."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import altopt
from benchmarks import gpu_workloads as work
from benchmarks.agreement import bits, errors

pytestmark = pytest.mark.gpu(stage="values")

REPEATS = 20
STEPS = 4  # The first steps after a load prepare their launches, and later ones reuse them.
TILE_TOLERANCE = 0.1  # A tile that is wrong has an error near 1.


@pytest.fixture
def assert_agrees(record_property, toy, backend):
    """`run(backend)` returns the matrices to compare with the oracle's, and any further tensors that must repeat."""

    def check(run, tolerance):
        expected, _ = run("reference")
        found, rest = run(backend)
        error, tile_error = errors(found, expected)
        record_property("relative error", error)
        record_property("in the worst tile", tile_error)
        first, repeats = bits([*found, *rest]), (run(backend) for _ in range(1 if toy else REPEATS))
        differing = sum(not torch.equal(bits([*again, *rest]), first) for again, rest in repeats)
        record_property("repeats that differ", differing)
        assert differing == 0
        assert error <= tolerance
        assert tile_error <= TILE_TOLERANCE

    return check


def later_steps(build, params):
    """A run of `STEPS` steps from the oracle's state after two, which returns the weights' changes and the state.

    Adam's first update is the gradient's sign, which rounding flips near zero, and two refreshes may choose different
    bases that are equally good. A shared start leaves only what the kernels themselves do differently.
    """

    def take_steps(optimizer, gradients):
        for of_one_step in gradients:
            for param, gradient in zip(params, of_one_step, strict=True):
                param.grad = gradient
            optimizer.step()

    gradients = [[work.gradient_like(param) for param in params] for _ in range(2 + STEPS)]
    oracle = build("reference")
    take_steps(oracle, gradients[:2])
    state, starts = oracle.state_dict(), [param.detach().clone() for param in params]

    def run(backend):
        for param, start in zip(params, starts, strict=True):
            param.detach().copy_(start)
        optimizer = build(backend)
        optimizer.load_state_dict(copy.deepcopy(state))
        take_steps(optimizer, gradients[2:])
        assert optimizer.backend == backend
        changes = [param.detach().float() - start for param, start in zip(params, starts, strict=True)]
        states = optimizer.state_dict()["state"].values()
        return changes, [value for each in states for value in each.values() if torch.is_tensor(value)]

    return run


# The rates below move a weight by about its own size, so that rounding it to bf16 does not drown the update.
# The tolerances are those of `altopt check`, and for VCAS that of the kernel's own test.


@pytest.mark.gpu(family="adam")
def test_8bit_adamw_agrees(assert_agrees, toy, device):
    params = work.weights(list(work.llama_shapes(toy).values()), device)
    assert_agrees(later_steps(partial(work.adamw_8bit, params, toy=toy, lr=1e-2), params), 5e-3)


@pytest.mark.gpu(family="galore")
@pytest.mark.parametrize("residual", [False, True], ids=["plain", "residual"])
def test_galore_agrees(assert_agrees, toy, device, residual):
    params = work.weights(list(work.llama_shapes(toy).values()), device)

    def build(backend):
        group = {"params": params, **work.galore_keys(toy, residual=residual, scale=1.0)}
        return work.adamw_8bit([group], backend, toy, lr=0.05)

    assert_agrees(later_steps(build, params), 3e-2)


@pytest.mark.gpu(family="muon")
@pytest.mark.parametrize("bits", [8, 4], ids="{}-bit".format)
def test_muon_agrees(assert_agrees, toy, device, bits):
    """Without the iteration, which is cuBLAS's on every backend, and would spread one wrong tile over all."""
    params = work.weights(list(work.llama_shapes(toy).values()), device)

    def build(backend):
        rate = 0.02 * params[0].numel() ** 0.5
        return altopt.Muon(params, rate, weight_decay=0.0, ns_steps=0, state_bits=bits, backend=backend)

    assert_agrees(later_steps(build, params), 5e-3)


@pytest.mark.gpu(family="lora")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
def test_scaled_lora_agrees(assert_agrees, toy, device, dtype):
    layers = work.llama_block(toy)[-1:] if toy else work.llama_block(toy) * 4
    params = work.weights([shape for out, inputs in layers for shape in ((16, inputs), (out, 16))], device, dtype)

    def build(backend):
        return altopt.ScaledAdamW(params, lr=3e-3, optimizer_reg=1e-2, number_experts=1, backend=backend)

    assert_agrees(later_steps(build, params), 5e-3)


def signs_times_powers_of_two(samples, tokens, width, device):
    """Rows whose squares add up exactly, in samples of equal norm, so that every backend draws the same ones.

    With other values the norms differ in their last bit, which now and then moves the draw to a neighbouring row.
    """
    signs = 2.0 * torch.randint(2, (samples, tokens, width), device=device) - 1
    return (signs / (1 << torch.randint(4, (tokens, 1), device=device))).bfloat16()


@pytest.mark.gpu(family="vcas")
@pytest.mark.parametrize("layer", ["attention", "up", "down"])
def test_sampled_product_agrees(assert_agrees, toy, device, layer):
    outputs, inputs = work.llama_shapes(toy)[layer]
    linear = nn.Linear(inputs, outputs, bias=False, device=device, dtype=torch.bfloat16)
    model = nn.Sequential(nn.Sequential(linear))
    batch = (4, 32) if toy else (16, 512)
    x, grad = (signs_times_powers_of_two(*batch, width, device) for width in (inputs, outputs))

    def run(backend):
        scheme = altopt.vcas.apply(model, backend=backend, seed=0)
        scheme.set_ratios(act=0.5, weight=0.5)
        sampled = torch.autograd.grad(model(x), [linear.weight], grad)
        scheme.remove()
        return sampled, []

    assert_agrees(run, 8e-3)
    exact = torch.autograd.grad(model(x), [linear.weight], grad)
    assert errors(run("reference")[0], exact)[0] > 0.5, "nothing was sampled"
