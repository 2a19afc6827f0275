"""No Triton product on Hopper has an operand changed under it. The interpreter cannot show such a race."""

import ast
import itertools
from collections import defaultdict
from pathlib import Path

import pytest
import torch

import altopt
from altopt.kernels.backends import Backend
from altopt.kernels.lora.spec import MAX_RANK, Factor, PairJob, PairShape, step_pairs
from altopt.kernels.projection.spec import project, project_adam, project_back
from tests.gpu_compile import specimens
from tests.gpu_compile.pending_dots import find_hazards
from tests.gpu_compile.triton_compiler import name_of
from tests.gpu_compile.triton_launches import distinct_launches, hopper_ttgir, record_launches
from tests.kernels.arena import CPU, DTYPES, Arena
from tests.kernels.cases import MOVE, back_job, project_adam_job, project_job

TRITON = Backend("triton")
SHAPE = (16, 16)
LAYOUTS = ("contiguous", "padded", "strided")  # One for each kind of access.
BOTH = (False, True)

# There are too many kinds to compile them all. Each value of the constants below is compiled at least once for each
# type of input. All other constants, new ones included, are compiled in every combination that is ever launched.
NOT_CROSSED = {
    # These act before or after the loop. Each project kernel holds the loops of both sides.
    "_project_kernel": {"ALIGNED", "FUSED", "QUANTIZED", "maxnreg"},
    "_project_back_kernel": {"WEIGHT", "GRAD", "ACCESS", "SCALES_LINES", "STOCHASTIC", "maxnreg"},
    # These leave the products in fp64, which is never asynchronous.
    "gram_kernel": {"PARTNER", "SPACED", "DTYPE"},
    "preconditioned_kernel": {"SIDE", "SPACED", "DTYPE", "GRAD_DTYPE", "ADAM", "STOCHASTIC", "maxnreg"},
}


def launch_projections():
    arena = Arena(CPU)
    ranks = (128, 64, 32, 256, 100, 60, 30)
    for case in itertools.product(ranks, BOTH, DTYPES.values(), LAYOUTS):
        project(TRITON, [project_job(arena, SHAPE, *case, squares=squares) for squares in BOTH])
        project_adam(TRITON, [project_adam_job(arena, SHAPE, *case, bits=bits) for bits in (8, 32)])


def launch_back_projections():
    arena = Arena(CPU)
    for left, dtype, layout, stochastic in itertools.product(BOTH, DTYPES.values(), LAYOUTS, BOTH):
        residuals = [None, *((grad_dtype, layout) for grad_dtype in DTYPES.values())]
        case, move = (SHAPE, 128, left, dtype, layout), MOVE._replace(stochastic=stochastic)
        project_back(TRITON, [back_job(arena, *case, residual=residual, move=move) for residual in residuals])


def launch_lora_steps():
    def factor(rank, dtype, adam, stochastic):
        weight, grad = torch.zeros(2, 2, rank, 8, dtype=dtype)
        moments = torch.zeros(2, *weight.shape) if adam else (None, None)
        steps = torch.zeros(2, dtype=torch.int64)
        return Factor(weight, grad, *moments, steps, torch.ones(2), move=MOVE._replace(stochastic=stochastic))

    # A small tile, a large one, and several.
    for rank, interleaved, *options in itertools.product((16, 32, MAX_RANK), BOTH, DTYPES.values(), BOTH, BOTH):
        factors = factor(rank, *options), factor(rank, *options)
        step_pairs(TRITON, [PairJob(*factors, PairShape(rank, 2, interleaved), 1e-6, False)])


def traits(launch):
    """What compiling this launch would cover."""
    _, kernel, _, constants = launch
    crossed = tuple(item for item in constants.items() if item[0] not in NOT_CROSSED[kernel])
    singly = {(kernel, constants.get("INPUT"), name, constants[name]) for name in NOT_CROSSED[kernel]}
    return {(kernel, crossed), *singly}


def covering(launches):
    """Few launches that have all the traits of them all."""
    candidates = [(launch, traits(launch)) for launch in launches]
    missing = set().union(*(own for _, own in candidates))
    while missing:
        launch, own = max(candidates, key=lambda candidate: len(candidate[1] & missing))
        missing -= own
        yield launch


def launch_specimens():
    tiles, out = torch.empty(8, 64, 64, dtype=torch.bfloat16), torch.empty(64, 64)
    for sums, scales in ((False, False), (True, False), (False, True)):
        specimens.product_kernel[(1,)](tiles, tiles, out, 8, SUMS_LEFT=sums, SCALES_LEFT=scales, num_stages=3)


@pytest.fixture(scope="module")
def compiled():
    """The TTGIR of each launch, by kernel and then by the launch's name."""
    launches = distinct_launches(lambda: (launch_projections(), launch_back_projections(), launch_lora_steps()), 90)
    chosen = [*covering(launch for launch in launches if launch[1] in NOT_CROSSED), *record_launches(launch_specimens)]
    by_kernel = defaultdict(dict)
    for launch, ttgir in zip(chosen, hopper_ttgir(chosen), strict=True):
        by_kernel[launch[1]][name_of(launch)] = ttgir
    return by_kernel


@pytest.mark.parametrize("kernel", NOT_CROSSED)
def test_no_operand_changes_under_a_pending_dot(compiled, kernel):
    assert compiled[kernel], "nothing launches it"
    dot = "ttng.warp_group_dot " if kernel.startswith("_project") else "tt.dot "
    assert [name for name, ttgir in compiled[kernel].items() if dot not in ttgir] == []
    hazards = [f"{name}: {hazard}" for name, ttgir in compiled[kernel].items() for hazard in find_hazards(ttgir)]
    assert not hazards, "\n".join(hazards)


def test_the_checker_finds_each_hazard_in_a_specimen(compiled):
    plain, summed, scaled = compiled["product_kernel"].values()
    assert "pendings = 1" in plain
    assert find_hazards(plain) == []
    assert find_hazards(summed) == [
        "too few buffers in 2x64x64xbf16: ttg.async_copy_global_to_local overwrites one that a pending dot reads"
    ]
    assert find_hazards(scaled) == ["a dot that reads registers is still pending when its loop goes round"]
    with pytest.raises(NotImplementedError, match="unheard_of_copy"):
        find_hazards(plain.replace("async_copy_global_to_local", "unheard_of_copy"))


def kernels_with_a_dot(paths):
    """The Triton functions that reach a dot, perhaps through helpers, and that are not helpers themselves."""
    uses = {}
    for path in paths:
        nodes = list(ast.walk(ast.parse(path.read_text())))
        renamed = {node.asname: node.name for node in nodes if isinstance(node, ast.alias) and node.asname}
        for node in nodes:
            if isinstance(node, ast.FunctionDef) and any("jit" in ast.unparse(each) for each in node.decorator_list):
                called = (ast.unparse(call.func) for call in ast.walk(node) if isinstance(call, ast.Call))
                uses[path, node.name] = {renamed.get(name, name).rpartition(".")[2] for name in called}
    reaching = {"dot", "dot_scaled"}
    while more := {name for (_, name), called in uses.items() if called & reaching} - reaching:
        reaching |= more
    helpers = set().union(*uses.values())
    return sorted(name for (_, name), called in uses.items() if called & reaching and name not in helpers)


def test_every_kernel_with_a_dot_is_covered():
    sources = [path for path in Path(altopt.__file__).parent.rglob("*.py") if "jit" in path.read_text()]
    assert kernels_with_a_dot(sources) == sorted(NOT_CROSSED), "add the kernel to NOT_CROSSED, and launch it above"
    assert "product_kernel" in kernels_with_a_dot([*sources, Path(specimens.__file__)])
