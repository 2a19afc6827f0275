"""Steps a weight of more than 2³¹ elements, where a 32-bit offset would go wrong.

It needs 13 GB, so pytest runs it only by name: `pytest tests/kernels/huge_tensor.py`. On a GPU it runs there too.
"""

import pytest
import torch

import altopt
from altopt.kernels.adam.spec import AdamJob, adam_update
from altopt.kernels.backends import Backend
from altopt.kernels.projection.spec import ProjectBackJob, ProjectJob, project, project_back
from altopt.kernels.random import Seed
from altopt.kernels.update import Move
from tests.kernels.arena import CPU, Arena
from tests.kernels.cases import MOVE, SEED, stored_moments, torch_coefficients
from tests.variants import HAS_REAL_GPU, on

HEIGHT, WIDTH, BAND = 2**16 + 64, 2**15, 16
BANDS = [slice(top, top + BAND) for top in (0, 2**15, 2**16 - BAND, 2**16, HEIGHT - BAND)]  # Around 2³⁰ and 2³¹.
ORACLE = Backend("reference")

pytestmark = on("cpp", "triton", "cuda") if HAS_REAL_GPU else on("cpp")


def huge_matrix(arena, elsewhere):
    """Random whole numbers in the bands."""
    matrix = torch.full((HEIGHT, WIDTH), elsewhere, dtype=torch.bfloat16, device=arena.device)
    for band in BANDS:
        matrix[band] = arena.integers(4, BAND, WIDTH)
    return matrix


def test_adamw8bit(variant):
    arena, zeros = Arena(variant.device), torch.zeros(BAND, WIDTH)
    weight = torch.nn.Parameter(huge_matrix(arena, 2.0))
    weight.grad = huge_matrix(arena, 1.0)
    before = [weight.detach()[band].to(CPU, copy=True) for band in BANDS]
    optimizer = altopt.AdamW8bit([weight], lr=0.3, weight_decay=0.0, backend=variant.name)
    optimizer.step()

    coefficients = torch_coefficients(1, 1e-8)
    for band, expected in zip(BANDS, before, strict=True):
        moments, seed = stored_moments(Arena(CPU), zeros, zeros, 8), Seed(0, 1, band.start * WIDTH)
        job = AdamJob(weight.grad[band].cpu(), expected, moments, coefficients, seed, Move(0.3, 1.0, True))
        adam_update(ORACLE, [job])
        state = optimizer.state[weight]
        for found, wanted in [(weight, expected), (state["exp_avg"], moments.m), (state["exp_avg_sq"], moments.v)]:
            assert (found[band].cpu() != wanted).float().mean() < 1e-3
        weight.detach()[band] = 1.7
    assert [extreme.item() for extreme in weight.detach().aminmax()] == pytest.approx([1.7, 1.7], abs=0.008)


@pytest.mark.parametrize("left", [False, True], ids=["right", "left"])
def test_projection(variant, left):
    arena, rank = Arena(variant.device), 4
    weight, grad = huge_matrix(arena, 0.0), huge_matrix(arena, 0.0)
    rows, columns = (WIDTH, HEIGHT) if left else (HEIGHT, WIDTH)
    basis, direction, scale = arena.integers(3, columns, rank), arena.integers(3, rows, rank), arena.integers(3, rows)
    before = [weight[band].to(CPU, copy=True) for band in BANDS]
    low_rank, wanted = arena.output(rows, rank), torch.zeros(rows, rank)
    project(variant.backend, [ProjectJob(grad, left, arena.place(basis), low_rank)])
    factors = arena.place(basis), arena.place(direction)
    project_back(variant.backend, [ProjectBackJob(weight, left, *factors, MOVE, SEED, grad, arena.place(scale))])

    for band, expected in zip(BANDS, before, strict=True):
        part, seed = grad[band].cpu(), SEED._replace(offset=band.start * WIDTH)
        if left:
            wanted += part.float().T @ basis[band]
            job = ProjectBackJob(expected, left, basis[band], direction, MOVE, seed, part, scale)
        else:
            wanted[band] = part.float() @ basis
            job = ProjectBackJob(expected, left, basis, direction[band], MOVE, seed, part, scale[band])
        project_back(ORACLE, [job])
        assert torch.equal(weight[band].cpu(), expected)
    assert torch.equal(low_rank.cpu(), wanted)
