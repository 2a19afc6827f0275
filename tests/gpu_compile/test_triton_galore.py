"""The Triton kernels that GaLore and 8-bit AdamW launch, compiled for real GPUs."""

import re

import pytest
import torch

import altopt
from altopt.kernels.adam.spec import adam_update
from altopt.kernels.backends import Backend
from altopt.kernels.projection.spec import project, project_adam, project_back
from tests.gpu_compile.triton_launches import compile_launches, record_launches
from tests.kernels.arena import CPU, Arena
from tests.kernels.cases import adam_job, back_job, measure_and_fold, project_adam_job, project_job, residual_job
from tests.training import give_gradients, parameters, train
from tests.variants import on

TRITON = Backend("triton")
SHAPE, RANK = (128, 128), 128


def llama_step():
    arena = Arena(CPU)
    project_adam(TRITON, [project_adam_job(arena, SHAPE, RANK, left, torch.bfloat16) for left in (False, True)])
    project_back(TRITON, [back_job(arena, SHAPE, RANK, left, torch.bfloat16) for left in (False, True)])
    adam_update(TRITON, [adam_job(arena, 256, 8, torch.bfloat16)])


def heaviest_of_the_rest():
    arena = Arena(CPU)
    project(TRITON, [project_job(arena, SHAPE, 100, False, torch.float16, "strided", squares=True)])
    project_back(TRITON, [back_job(arena, SHAPE, RANK, True, residual=(torch.float32, "contiguous"))])
    project_back(TRITON, [back_job(arena, SHAPE, RANK, True, torch.float16, residual=(torch.float16, "contiguous"))])
    adam_update(TRITON, [adam_job(arena, 256, 8, torch.float16)])
    measure_and_fold(TRITON, [residual_job(arena, SHAPE)])


def test_the_bf16_step_uses_tensor_cores_and_wide_asynchronous_copies():
    kernels = compile_launches(llama_step)
    products = [kernel for kernel in kernels if kernel.name.startswith("_project")]
    assert len(products) == 2 * 2  # On each architecture, one launch serves both sides of each product.
    for kernel in products:
        assert re.search(r"LDGSTS\S*\.128", kernel.sass), kernel
        # On an H100, an instruction without `gsb0` is one that the next need not wait for.
        assert re.search(r"HGMMA(?![^;]*gsb0)" if kernel.architecture == 90 else "HMMA", kernel.sass), kernel
        kernel.check(registers=128 if kernel.architecture == 90 else 255)
    for kernel in kernels:
        assert "STG.E.128" in kernel.sass, kernel
        assert not re.search(r"(LDG|STG)\.E\.[US](8|16)", kernel.sass), kernel


def test_the_8_bit_loop_takes_at_most_100_instructions_a_bf16_weight():
    job = adam_job(Arena(CPU), 256, 8, torch.bfloat16)
    (hopper,) = (each for each in compile_launches(lambda: adam_update(TRITON, [job])) if each.architecture == 90)
    loop = hopper.longest_loop()
    weights = 8 * len(re.findall(r"STG\.E\.128", "".join(loop)))  # Each such store is eight of a thread's weights.
    assert 30 < len(loop) / weights <= 100


def test_the_residuals_bf16_projection_fits_and_waits_for_each_product():
    job = project_job(Arena(CPU), SHAPE, RANK, False, torch.bfloat16, squares=True)
    kernels = compile_launches(lambda: project(TRITON, [job]))
    (hopper,) = (kernel for kernel in kernels if kernel.name.startswith("_project") and kernel.architecture == 90)
    assert set(re.findall(r"WARPGROUP\.DEPBAR\.LE gsb0, (\w+)", hopper.sass)) == {"0x0"}


def test_the_other_kernels_fit_and_use_no_atomics():
    for kernel in compile_launches(heaviest_of_the_rest):
        assert not re.search(r"\b(ATOMG?|REDG?)\.", kernel.sass), kernel


@on("triton")
@pytest.mark.parametrize("residual", [False, True])
def test_launches_neither_change_between_steps_nor_grow_with_the_model(variant, residual):
    def steady_launches(copies):
        shapes = [(512, 512), *[(32, 16), (16, 32)] * copies]
        matrices, vectors = (parameters(*each, device=variant.device) for each in (shapes, [(8,)] * copies))
        groups = [{"params": matrices, "rank": 8, "residual": residual, "refresh": "svd"}, {"params": vectors}]
        optimizer = altopt.AdamW8bit(groups, backend="triton")
        record_launches(lambda: train(optimizer, 1))
        for step in range(1, 3):
            give_gradients(optimizer, step)
            optimizer.param_groups[0]["lr"] /= 2
            yield record_launches(optimizer.step)

    first, *others = [*steady_launches(1), *steady_launches(3)]
    assert first
    assert all(launches == first for launches in others)
