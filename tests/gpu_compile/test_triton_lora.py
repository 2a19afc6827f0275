"""The LoRA step's Triton kernels, compiled for real GPUs."""

import pytest
import torch

import altopt
from tests.gpu_compile.triton_launches import compile_launches, record_launches
from tests.lora.oracle import give_gradients, make_pair


def step_of(params, optimizer_class=altopt.ScaledAdamW, **group):
    give_gradients(params)
    if torch.cuda.is_available():
        for param in params:
            param.data, param.grad = param.data.cuda(), param.grad.cuda()
    return optimizer_class([{"params": params, **group}], 0.1, backend="triton").step


def test_the_usual_step_multiplies_in_fp64_on_tensor_cores():
    kernels = compile_launches(step_of(make_pair(16)))
    products = [kernel for kernel in kernels if kernel.name.startswith(("gram", "preconditioned"))]
    assert len(products) == 8
    assert all("DMMA" in kernel.sass for kernel in products)


def test_packed_bfloat16_experts_of_the_largest_rank():
    a, b = make_pair(512, dtype=torch.bfloat16)
    a.requires_grad_(False)
    scaled = step_of([a, b], param_names=["lora_A", "lora_B"], packed={"lora_A": 2})
    packed = make_pair(4, dtype=torch.float16, experts=(2,))
    plain = step_of(packed, altopt.lora.SGD, param_names=["lora_A", "lora_B"])
    kernels = compile_launches(lambda: (scaled(), plain()))
    assert {kernel.name.partition("_")[0] for kernel in kernels} == {
        "usage",
        "gram",
        "inverse",
        "preconditioned",
        "plain",
    }


def test_8_bit_moments_are_decoded_and_encoded():
    packed = {"param_names": ["lora_A", "lora_B"], "packed": {"lora_A": 2}}
    step = step_of(make_pair(4), altopt.lora.AdamW, state_bits=8, min_8bit_size=1, **packed)
    kernels = compile_launches(step)
    assert any(kernel.name.startswith("_convert") for kernel in kernels)


@pytest.mark.parametrize("pairs", [1, 700])
def test_launches_do_not_grow_with_the_pairs(pairs):
    params = [factor for index in range(pairs) for factor in make_pair(4, 8 + index % 5, 8)]
    assert len(record_launches(step_of(params))) == 6
