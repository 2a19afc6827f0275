"""The paths that only the GPU backends have: aligned tiles, slabs, and offsets beyond 32 bits."""

import pytest
import torch

from altopt.kernels.projection import cublas
from altopt.kernels.projection.spec import project, project_adam, project_back
from altopt.kernels.random import Seed
from tests.kernels.arena import Arena, beside_oracle
from tests.kernels.cases import assert_adam_agrees, back_job, project_adam_job, project_job
from tests.variants import on

each_side = pytest.mark.parametrize("left", [False, True], ids=["right", "left"])
BF16 = torch.bfloat16


def check_products(variant, cases):
    """Each case is the shape, rank, side, dtype and layout of a weight."""

    def projections(arena):
        return [project_job(arena, *case, squares=True) for case in cases]

    def moves(arena):
        plain = [back_job(arena, *case, seed=Seed(1, 2, 2**32 - 999)) for case in cases]
        return plain + [back_job(arena, *case, residual=case[3:]) for case in cases]

    for job, expected in beside_oracle(variant, project, projections):
        assert torch.equal(job.low_rank.cpu(), expected.low_rank)
        assert torch.equal(job.row_squares.cpu(), expected.row_squares)
    for job, expected in beside_oracle(variant, project_back, moves):
        assert torch.equal(job.weight.cpu(), expected.weight)


@on("triton")
@each_side
def test_aligned_matrices_of_several_tiles(variant, left):
    check_products(variant, [((136, 144), 136, left, BF16, "contiguous"), ((2, 8, 136), 8, left, BF16, "transposed")])


@on("triton")
@each_side
def test_fused_update_of_several_tiles(variant, left):
    def build(arena):
        return [project_adam_job(arena, *case, left, BF16) for case in (((136, 152), 24), ((2, 160, 160), 8))]

    for job, expected in beside_oracle(variant, project_adam, build):
        assert_adam_agrees(job.adam, expected.adam)


@on("cuda")
@each_side
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "strided"])
def test_slabs_of_rows_and_of_matrices(variant, left, layout, monkeypatch):
    monkeypatch.setattr(cublas, "_SMALLEST_SLAB", 1000)
    shapes = [(300, 7), (45, 67), (2, 40, 41), (7, 16, 24), (2, 1100)]
    check_products(variant, [(shape, 2, left, dtype, layout) for shape in shapes for dtype in (BF16, torch.float16)])


@on("cuda")
@each_side
def test_a_card_without_bf16_products_multiplies_in_fp32(variant, left, monkeypatch):
    multiply, input_dtypes = cublas._multiply, set()

    def watched(a, b, out):
        input_dtypes.update((a.dtype, b.dtype))
        multiply(a, b, out)

    monkeypatch.setattr(cublas, "_input_dtype", lambda *_: torch.float32)
    monkeypatch.setattr(cublas, "_multiply", watched)
    monkeypatch.setattr(cublas, "_SMALLEST_SLAB", 1000)
    check_products(variant, [((45, 67), 5, left, BF16, layout) for layout in ("contiguous", "transposed")])
    assert input_dtypes == {torch.float32}


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older versions have no meta kernel for this overload")
def test_the_bf16_product_that_only_a_gpu_runs_is_a_valid_call():
    a, b = (torch.empty(shape, dtype=BF16, device="meta") for shape in ((1, 4, 5), (1, 5, 6)))
    out = torch.empty(1, 4, 6, device="meta")
    cublas._multiply(a, b, out)
    assert (out.shape, out.dtype) == ((1, 4, 6), torch.float32)


@on("triton", "cuda")
@each_side
@pytest.mark.parametrize(("lines", "stride"), [(40, 2**26), (160, 2**24 - 8)], ids=["within a tile", "between tiles"])
def test_offsets_beyond_32_bits(variant, left, lines, stride):
    memory = torch.empty(2**31 + 2**29, dtype=BF16, device=variant.device)  # A CPU maps only the pages that are used.

    def spread(matrix):
        return memory.as_strided(matrix.shape, (stride, 1)).copy_(matrix)

    arena = Arena(variant.device)
    near = project_job(arena, (lines, 16), 8, left, BF16, squares=True)
    far = near._replace(grad=spread(near.grad), low_rank=near.low_rank.clone(), row_squares=near.row_squares.clone())
    project(variant.backend, [near, far])
    assert torch.equal(far.low_rank, near.low_rank)
    assert torch.equal(far.row_squares, near.row_squares)

    near = back_job(arena, (lines, 16), 8, left, BF16)
    far = near._replace(weight=spread(near.weight))
    project_back(variant.backend, [near, far])
    assert torch.equal(far.weight, near.weight)
