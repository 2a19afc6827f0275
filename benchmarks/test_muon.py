"""Muon's step beside its bare matrix products and beside torch's, on the matrices of four SmolLM2-135M blocks."""

import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import altopt
from benchmarks import gpu_workloads
from benchmarks.machine import has_products
from tests.memory import allocator_peak

BLOCK = [(576, 576), (192, 576), (192, 576), (576, 576), (1536, 576), (1536, 576), (576, 1536)]
CPU = torch.device("cpu")


class Products(TorchDispatchMode):
    """Notes the products of a step, to time them again on random operands of the same layouts with nothing between."""

    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.baddbmm_.default:
            self._calls.append([_stand_in(each.shape, each.stride(), role) for role, each in enumerate(args[:3])])
        return func(*args, **(kwargs or {}))

    def replay(self):
        assert self._calls
        for out, left, right in self._calls:
            out.baddbmm_(left, right, beta=0)


def _stand_in(shape, strides, role):
    return _memory(role).as_strided(shape, strides)


@functools.cache
def _memory(role):
    return torch.randn(1 << 21)


def textbook_products(params):
    """The fifteen products for each matrix that the definition has, in fp32."""
    matrices = [(param.grad if len(param) <= param.shape[1] else param.grad.T) for param in params]

    def run():
        for x in matrices * 5:
            gram = x @ x.T
            (gram @ gram) @ x

    return run


def smol_blocks(toy):
    shapes = [(rows // 24, columns // 24) for rows, columns in BLOCK] if toy else BLOCK * 4
    return gpu_workloads.weights(shapes, CPU, torch.float32)


@pytest.mark.parametrize("bits", [4, 8, 32], ids="{}-bit".format)
def test_bar_muon_step(side_by_side, toy, bits):
    params = smol_blocks(toy)
    optimizer = altopt.Muon(params, state_bits=bits)
    with Products() as products:
        optimizer.step()
    steps = {"altopt": optimizer.step, "its products": products.replay, "the definition's": textbook_products(params)}
    side_by_side.time(steps, least_rounds=5)
    side_by_side.bar("time / its products", side_by_side.ratio("altopt", "its products"), at_most=1.15)
    side_by_side.figure("time / the definition's products", side_by_side.ratio("altopt", "the definition's"))


def test_bar_muon_beside_torchs(side_by_side, toy):
    """torch's always iterates in bf16, and ours does so too where the CPU has such products."""
    ours = altopt.Muon(smol_blocks(toy), ns_dtype=torch.bfloat16 if has_products(torch.bfloat16) else None)
    side_by_side.time({"altopt": ours.step, "torch": torch.optim.Muon(smol_blocks(toy)).step}, warmup=0, least_rounds=1)
    side_by_side.bar("time / torch's", side_by_side.ratio("altopt", "torch"), at_most=1)


def test_bar_muon_memory(side_by_side, toy):
    """A square, which takes the most, and so large that four copies exceed 256 MB. More steps take no more."""
    params = gpu_workloads.weights([(64, 64) if toy else (4160, 4160)], CPU, torch.float32)
    optimizer = altopt.Muon(params, ns_steps=1, state_bits=4)
    side_by_side.time({"altopt": optimizer.step}, warmup=0, least_rounds=1)
    state = sum(value.nbytes for value in optimizer.state[params[0]].values() if torch.is_tensor(value))
    side_by_side.bar("state / fp32 AdamW's", state / (2 * params[0].nbytes), at_most=0.075)
    side_by_side.bar("extra memory / the matrix", allocator_peak(optimizer.step) / params[0].nbytes, at_most=4)


@pytest.mark.gpu(stage="steps", family="muon")
def test_muon_step_on_a_gpu(side_by_side, backend, device, toy):
    params = gpu_workloads.weights(gpu_workloads.llama_block(toy), device)
    steps = {f"{bits} bits": altopt.Muon(params, state_bits=bits, backend=backend).step for bits in (4, 8)}
    side_by_side.time(steps | {"torch": torch.optim.Muon(params).step}, device=device)
    side_by_side.bar("time / torch's", side_by_side.ratio("4 bits", "torch"), at_most=1)
