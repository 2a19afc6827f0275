"""Jobs for the Adam and GaLore kernels, and what it means for two results to agree."""

import torch

from altopt.kernels import nibbles
from altopt.kernels.adam.spec import AdamJob, Coefficients
from altopt.kernels.codec import decode, encode
from altopt.kernels.moments.spec import ConvertJob, Moments
from altopt.kernels.momentum.spec import BLOCK_SIZES, MomentumJob
from altopt.kernels.projection.spec import ProjectAdamJob, ProjectBackJob, ProjectJob
from altopt.kernels.random import Seed
from altopt.kernels.residual.spec import ResidualJob, fold_residual, measure_residual
from altopt.kernels.sgd.spec import SgdJob
from altopt.kernels.update import Move
from tests.kernels.arena import assert_within, last_place, representable

COEFFICIENTS = Coefficients(0.9, 0.999, 1e-8, 0.7)
SEED = Seed(position=3, step=17)
MOVE = Move(2**-10, 1 - 2**-6, True)  # Exact in fp32 on whole numbers.
_FEW_DENORMALS = 2.0**-147


def stored_moments(arena, m, v, bits):
    if bits == 32:
        return Moments(arena.place(m), arena.place(v))
    (m, m_absmax), (v, v_absmax) = encode(m, signed=True), encode(v, signed=False)
    return Moments(*map(arena.place, (m, v, m_absmax, v_absmax)))


def moment_values(moments):
    m, v, m_absmax, v_absmax = (None if tensor is None else tensor.cpu() for tensor in moments)
    return (m, v) if m_absmax is None else (decode(m, m_absmax, signed=True), decode(v, v_absmax, signed=False))


def torch_coefficients(step, eps):
    """Those of torch's AdamW with its default betas."""
    root = (1 - 0.999**step) ** 0.5
    return Coefficients(0.9, 0.999, eps * root, root / (1 - 0.9**step))


def random_moments(arena, scale, bits):
    m, other = arena.normal(*scale.shape) * scale, arena.normal(*scale.shape) * scale
    m = m.clamp(-1e19, 1e19)  # No gradient that Adam accepts leads further.
    return stored_moments(arena, m, m.square() + other.square().clamp(max=1e38), bits)


def adam_job(arena, size, bits=8, dtype=torch.float32, grad_dtype=None, *, magnitude=1.0, spoil=(), **fields):
    """Entries span four decades, so that squares reach every code. `spoil` holds (index, gradient) pairs."""
    scale = magnitude * 10 ** (-4 * arena.uniform(size))
    grad = representable(arena.normal(size) * scale, grad_dtype or dtype)
    for index, value in spoil:
        grad[index] = value
    fields = {"coefficients": COEFFICIENTS, "seed": SEED, "move": MOVE} | fields
    if "grad_scale" in fields:
        fields["grad_scale"] = arena.place(torch.tensor(fields["grad_scale"]), read_only=True)
    target = arena.place((0.02 * arena.normal(size)).to(dtype)) if fields["move"] else arena.output(size)
    return AdamJob(arena.place(grad, read_only=True), target, random_moments(arena, scale, bits), **fields)


def sgd_job(arena, size, dtype=torch.float32, direction_dtype=None, spoil=None):
    """All numbers are whole, so the result is exact before its last rounding."""
    direction = arena.integers(8, size).to(direction_dtype or dtype)
    if spoil is not None:
        direction[size // 2] = spoil
    weight = arena.place((arena.integers(128, size) / 64).to(dtype))
    return SgdJob(arena.place(direction, read_only=True), weight, SEED, MOVE)


def momentum_job(
    arena, size, bits, dtype=torch.float32, direction_dtype=torch.float32, *, magnitude=1.0, spoil=None, **fields
):
    grad, m = (magnitude * arena.normal(size).clamp(-4, 4) for _ in range(2))
    if spoil is not None:
        grad[size // 2] = spoil
    stored = (m,) if bits == 32 else encode(m, signed=True) if bits == 8 else nibbles.encode(m)
    momentum, absmax, *_ = *map(arena.place, stored), None
    outputs = arena.output(size, dtype=direction_dtype), arena.output(-(-size // BLOCK_SIZES[bits]))
    fields = {"nesterov": True, "beta": 0.9, "seed": SEED} | fields
    return MomentumJob(arena.place(grad.to(dtype), read_only=True), momentum, absmax, *outputs, bits, **fields)


def convert_job(arena, size, *, decodes, seed=SEED):
    scale = 10 ** (-4 * arena.uniform(size))
    values = (arena.output(size), arena.output(size)) if decodes else random_moments(arena, scale, 32)[:2]
    return ConvertJob(random_moments(arena, scale, 8), *values, seed)


def assert_adam_agrees(job, expected):
    m, v = moment_values(expected.moments)
    if job.moments.m_absmax is None:
        assert_within(job.moments.m, m, 1e-6 * (m.abs() + v.sqrt()) + 1e-6 * _cancelled(m) + _FEW_DENORMALS)
        assert_within(job.moments.v, v, 1e-6 * v + _FEW_DENORMALS)
    else:
        for absmax, wanted in zip(job.moments[2:], expected.moments[2:], strict=True):
            assert_within(absmax, wanted, 1e-5 * wanted)
        pairs = zip(job.moments[:2], expected.moments[:2], moment_values(job.moments), (m, v), strict=True)
        for codes, wanted_codes, values, wanted in pairs:
            apart = (codes.cpu().int() - wanted_codes.int()).abs() * ((values - wanted).abs() > _FEW_DENORMALS)
            assert (apart <= 1).all()
            _assert_rare(apart != 0)
    target = expected.target
    if not expected.move:
        assert_within(job.target, target, 1e-5 * (target.abs() + _largest(target)))
        return
    assert_within(job.target, target, 2 * last_place(target) + 1e-5 * expected.move.lr)
    if target.dtype is not torch.float32:
        _assert_rare(job.target.cpu() != target)


def _cancelled(m):
    """Where squares underflow, only the other entries tell how large the terms of a sum were."""
    return _largest(m) if _largest(m) < 1e-14 else 0.0


def _largest(values):
    return values.abs().max() if values.numel() else 0.0


def _assert_rare(differs):
    """With the same random bits, only a value within fp32's error of a threshold rounds the other way."""
    assert differs.sum() <= 1 + differs.numel() / 500


def _oriented(shape, left):
    *stack, height, width = shape
    return (stack, width, height) if left else (stack, height, width)


def project_job(arena, shape, rank, left, dtype=torch.float32, layout="contiguous", *, magnitude=None, squares=False):
    """With no `magnitude`, all numbers are whole and the result is exact."""
    stack, rows, columns = _oriented(shape, left)
    if magnitude is None:
        grad, basis = arena.integers(8, *shape), arena.integers(4, *stack, columns, rank)
    else:
        grad, basis = magnitude * arena.normal(*shape), arena.normal(*stack, columns, rank) / max(columns, 1) ** 0.5
    return ProjectJob(
        arena.place(representable(grad, dtype), layout, read_only=True),
        left,
        arena.place(basis, read_only=True),
        arena.output(*stack, rows, rank),
        arena.output(*stack, rows) if squares else None,
    )


def project_adam_job(arena, *arguments, bits=8, seed=SEED):
    project = project_job(arena, *arguments)
    moments = random_moments(arena, torch.full(project.low_rank.shape, 100.0), bits)
    return ProjectAdamJob(project, AdamJob(project.low_rank, project.low_rank, moments, COEFFICIENTS, seed))


def back_job(
    arena, shape, rank, left, dtype=torch.float32, layout="contiguous", *, magnitude=None, residual=None, **fields
):
    """With no `magnitude`, the result is exact before its last rounding. `residual` is a dtype and a layout."""
    stack, rows, columns = _oriented(shape, left)

    def draw(largest, scale, *size):
        return arena.integers(largest, *size) if magnitude is None else scale * arena.normal(*size)

    scale = magnitude or 1.0
    weight = arena.place(representable(draw(128, scale, *shape) / 64, dtype), layout)
    basis = arena.place(draw(3, max(columns, 1) ** -0.5, *stack, columns, rank), read_only=True)
    direction = arena.place(draw(3, 100 * scale, *stack, rows, rank), read_only=True)
    if residual:
        fields["grad"] = arena.place(representable(draw(8, scale, *shape), residual[0]), residual[1], read_only=True)
        fields["row_scale"] = arena.place(draw(3, 10, *stack, rows).abs(), read_only=True)
    return ProjectBackJob(weight, left, basis, direction, **{"move": MOVE, "seed": SEED} | fields)


def _product_error(dtype):
    """Relative to the sum of the terms' magnitudes. Only bf16 tensors allow bf16 factors."""
    return 2**-7 if dtype is torch.bfloat16 else 2e-6


def assert_projection_close(job, expected):
    grad = (expected.grad.mT if expected.left else expected.grad).double()
    terms = grad.abs() @ expected.basis.double().abs()
    assert_within(job.low_rank, expected.low_rank, _product_error(expected.grad.dtype) * terms + 1e-36)
    if expected.row_squares is not None:
        assert_within(job.row_squares, expected.row_squares, 1e-5 * expected.row_squares.double() + 1e-42)


def assert_weight_close(job, expected):
    terms = expected.direction.double().abs() @ expected.basis.double().abs().mT
    if expected.grad is not None:
        terms += (
            expected.row_scale.unsqueeze(-1) * (expected.grad.mT if expected.left else expected.grad).double().abs()
        )
    moved = _product_error(expected.weight.dtype) * expected.move.lr * (terms.mT if expected.left else terms)
    assert_within(job.weight, expected.weight, moved + 2 * last_place(expected.weight))


def residual_job(arena, shape, *, magnitude=1.0, last_norm=0.0, outside=1.0):
    """`outside` is about the share of each row's squared norm that lies outside the subspace, over that inside."""
    *stack, rows, _ = shape
    low_rank = magnitude * arena.normal(*shape)
    row_squares = low_rank.square().sum(dim=-1) * (1 + outside * (0.5 + arena.uniform(*stack, rows)))
    return ResidualJob(
        arena.place(low_rank, read_only=True),
        arena.place(arena.normal(*shape)),
        arena.place(row_squares, read_only=True),
        arena.output(*stack, rows),
        arena.output(*stack, 3, dtype=torch.float64),
        arena.place(last_norm * (0.5 + arena.uniform(*stack))),
    )


def measure_and_fold(backend, jobs):
    measure_residual(backend, jobs)
    fold_residual(backend, jobs)


def assert_residual_agrees(job, expected):
    assert_within(job.row_scale, expected.row_scale, 1e-5 * expected.row_scale + _FEW_DENORMALS)
    # Squares that underflow keep few digits, and a scale of up to 1e9 then multiplies them twice.
    lost = expected.low_rank.numel() * _FEW_DENORMALS * torch.tensor([1e19, 1, 1], dtype=torch.float64)
    sums, expected_sums = (each.sums.nan_to_num(torch.nan, posinf=-1.0) for each in (job, expected))
    assert_within(sums, expected_sums, 1e-5 * expected_sums.abs() + lost)
    assert_within(job.last_norm, expected.last_norm, 1e-5 * expected.last_norm + lost[0].sqrt())
    taken = (expected.row_scale.unsqueeze(-1) * expected.low_rank).abs().nan_to_num(0.0, 0.0)
    assert_within(job.direction, expected.direction, 1e-5 * (taken + expected.direction.abs()))
