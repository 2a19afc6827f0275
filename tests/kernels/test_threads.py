"""Replicas with different numbers of threads must stay identical to the bit."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from altopt.kernels.adam.spec import adam_update
from altopt.kernels.projection.spec import project, project_back
from tests.kernels import cases
from tests.kernels.arena import CPU, Arena
from tests.variants import on

MATRICES = [((1100, 210), 37, left, dtype) for left in (False, True) for dtype in (torch.float32, torch.bfloat16)]
WORK = {
    "adam": (adam_update, lambda arena: [cases.adam_job(arena, 100_001, bits, torch.bfloat16) for bits in (8, 32)]),
    "project": (
        project,
        lambda arena: [cases.project_job(arena, *kind, magnitude=1.0, squares=True) for kind in MATRICES],
    ),
    "project_back": (
        project_back,
        lambda arena: [cases.back_job(arena, *kind, magnitude=1.0, residual=(kind[3], "padded")) for kind in MATRICES],
    ),
    "residual": (cases.measure_and_fold, lambda arena: [cases.residual_job(arena, (2, 1500, 37), last_norm=0.5)]),
}


@on("cpp-avx512", "cpp-avx2", "cpp-portable")
@pytest.mark.parametrize(("operation", "build"), WORK.values(), ids=WORK)
def test_results_do_not_depend_on_the_number_of_threads(variant, operation, build):
    def results(threads):
        jobs = build(Arena(CPU))
        torch.set_num_threads(threads)
        operation(variant.backend, jobs)
        torch.set_num_threads(1)
        return [leaf for leaf in tree_leaves(jobs) if isinstance(leaf, torch.Tensor)]

    for alone, shared in zip(results(1), results(3), strict=True):
        assert torch.equal(alone, shared)
