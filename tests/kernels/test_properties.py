"""Random shapes, ranks, dtypes, strides and magnitudes: each backend against the oracle."""

from hypothesis import given
from hypothesis import strategies as st

from altopt.kernels.adam.spec import adam_update
from altopt.kernels.projection.spec import project, project_adam, project_back
from altopt.kernels.random import Seed
from tests.kernels import cases
from tests.kernels.arena import DTYPES, LAYOUTS, beside_oracle
from tests.variants import compiled

dtypes = st.sampled_from(list(DTYPES.values()))
layouts = st.sampled_from(LAYOUTS)
widths = st.sampled_from([8, 32])
magnitudes = st.integers(-30, 30).map(lambda exponent: 10.0**exponent)
origins = st.builds(Seed, st.integers(0, 10_000), st.integers(1, 10**6), st.integers(0, 2**33))
arenas = st.fixed_dictionaries({"seed": st.integers(0, 2**31), "misaligned": st.booleans()})
sides = st.integers(1, 90)
shapes = st.tuples(sides, sides) | st.tuples(st.integers(1, 3), sides, sides)
projections = st.tuples(shapes, st.integers(1, 70), st.booleans(), dtypes, layouts)


@compiled
@given(kind=st.tuples(st.integers(0, 1500), widths, dtypes, dtypes), magnitude=magnitudes, seed=origins, arena=arenas)
def test_adam(variant, kind, magnitude, seed, arena):
    def build(place):
        return [
            cases.adam_job(place, *kind, magnitude=magnitude, seed=seed),
            cases.adam_job(place, *kind[:2], magnitude=magnitude, seed=seed, move=None),
        ]

    for pair in beside_oracle(variant, adam_update, build, **arena):
        cases.assert_adam_agrees(*pair)


@compiled
@given(kind=projections, magnitude=magnitudes, squares=st.booleans(), arena=arenas)
def test_project(variant, kind, magnitude, squares, arena):
    def build(place):
        return [cases.project_job(place, *kind, magnitude=magnitude, squares=squares)]

    cases.assert_projection_close(*beside_oracle(variant, project, build, **arena)[0])


@compiled
@given(kind=projections, bits=widths, seed=origins, arena=arenas)
def test_project_adam(variant, kind, bits, seed, arena):
    def build(place):
        return [cases.project_adam_job(place, *kind, bits=bits, seed=seed)]

    [(job, expected)] = beside_oracle(variant, project_adam, build, **arena)
    cases.assert_adam_agrees(job.adam, expected.adam)


@compiled
@given(kind=projections, magnitude=magnitudes, residual=st.none() | st.tuples(dtypes, layouts), arena=arenas)
def test_project_back(variant, kind, magnitude, residual, arena):
    def build(place):
        return [cases.back_job(place, *kind, magnitude=magnitude, residual=residual)]

    cases.assert_weight_close(*beside_oracle(variant, project_back, build, **arena)[0])


@compiled
@given(shape=shapes, magnitude=magnitudes, last_norm=st.sampled_from([0.0, 0.5, 1e6]), arena=arenas)
def test_residual(variant, shape, magnitude, last_norm, arena):
    def build(place):
        return [cases.residual_job(place, shape, magnitude=magnitude, last_norm=last_norm)]

    cases.assert_residual_agrees(*beside_oracle(variant, cases.measure_and_fold, build, **arena)[0])
