"""`make gpu-check` on stand-in benchmarks that crash, hang and break the device, and its measure of agreement."""

import itertools
import json
import math
import sys
import time

import pytest
import torch

from benchmarks import gpu_workloads
from benchmarks.agreement import bits, errors
from benchmarks.gpu_check.jobs import Job, PytestJob
from benchmarks.gpu_check.scheduler import Scheduler
from benchmarks.gpu_check.stages import STAGES, Work, deadlines, run_stages
from benchmarks.gpu_check.summary import Summary

# In the file, the stages are in the wrong order.
BENCHMARKS = """
import json, os, pathlib, signal, sys, types
import pytest

RESULTS = pathlib.Path(__file__).parent / "results"

@pytest.mark.gpu
def test_reads_the_summary(record_property):
    record_property("so far", json.loads((RESULTS / "summary.json").read_text()))

@pytest.mark.gpu(stage="steps")
class TestSteps:
    def test_breaks_the_device(self):
        def synchronize():
            raise RuntimeError("CUDA error: an illegal memory access")
        cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=synchronize)
        sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)

    def test_after_the_error(self, record_property):
        record_property("has a sound device", "torch" not in sys.modules)

@pytest.mark.gpu(stage="values")
class TestValues:
    @pytest.mark.parametrize("backend", ["cuda", "triton"])
    def test_before_the_crash(self, backend, record_property):
        record_property("process", os.getpid())
        record_property("error", float("nan"))

    @pytest.mark.parametrize("backend", ["triton"])
    def test_crashes(self, backend):
        os.kill(os.getpid(), signal.SIGSEGV)

    @pytest.mark.parametrize("backend", ["triton"])
    def test_after_the_crash(self, backend):
        pytest.skip("no second GPU")

def test_is_not_for_a_gpu():
    raise AssertionError
"""
HANGS = """
import time
def test_first(record_property): record_property("ms", 1)
def test_hangs(): time.sleep(600)
def test_last(): pass
"""


@pytest.fixture(scope="module", autouse=True)
def _quick_pytest():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        yield


def project(folder, **files):
    (folder / "pytest.ini").write_text("[pytest]\nmarkers = gpu\n")
    for name, text in files.items():
        (folder / f"{name}.py").write_text(text)
    summary = Summary(folder / "results", {})
    return summary, Scheduler(summary, workers=2)


def python(code):
    return [sys.executable, "-S", "-c", code]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("check")
    summary, scheduler = project(folder, test_all=BENCHMARKS, test_broken="raise ImportError('absent')")
    ends = deadlines(["benchmarks", "steps", "values"], time.monotonic(), 600)
    run_stages(Work(python("pass"), folder, folder), ends, summary, scheduler, folder)
    summary.finished = True
    summary.write()
    return json.loads(summary.path.read_text())


def figures(report, test):
    return report["figures"][f"test_all.py::{test}"]


def test_stages_run_in_order_of_value_with_a_process_for_each_backend(report):
    assert list(report["stages"]) == ["setup", "values", "steps", "benchmarks"]
    assert list(report["stages"]["values"]) == ["triton, test_all", "cuda, test_all"]
    triton, cuda = (figures(report, f"TestValues::test_before_the_crash[{name}]") for name in ("triton", "cuda"))
    assert triton["process"] != cuda["process"]
    assert list(STAGES)[:3] == ["recommended-values", "recommended", "values"]


def test_a_crash_loses_only_its_own_test(report):
    crashed, other = report["stages"]["values"].values()
    assert (crashed["state"], crashed["passed_tests"], other["state"]) == ("crashed", 1, "passed")
    [(test, reason)] = crashed["failed"].items()
    assert test.endswith("test_crashes[triton]")
    assert "Segmentation fault" in reason
    assert list(crashed["skipped"].values()) == ["no second GPU"]
    assert figures(report, "TestValues::test_before_the_crash[triton]")["error"] == "NaN"
    assert (report["finished"], report["passed"]) == (True, False)


def test_a_sticky_error_fails_the_test_that_caused_it_and_no_other(report):
    [job] = report["stages"]["steps"].values()
    [(test, reason)] = job["failed"].items()
    assert (job["state"], test) == ("failed", "test_all.py::TestSteps::test_breaks_the_device")
    assert "illegal memory access" in reason
    assert figures(report, "TestSteps::test_after_the_error") == {"has a sound device": True}


def test_a_file_that_does_not_import_is_named_and_stops_nothing(report):
    listing = report["stages"]["setup"]["the list of benchmarks"]
    assert (listing["state"], list(listing["failed"])) == ("failed", ["test_broken.py"])
    assert report["stages"]["benchmarks"]["test_all"]["state"] == "passed"


def test_results_are_on_disk_before_the_next_stage_runs(report):
    so_far = figures(report, "test_reads_the_summary")["so far"]
    assert (so_far["finished"], so_far["passed"], len(so_far["figures"])) == (False, False, 3)
    assert so_far["stages"]["steps"] == report["stages"]["steps"]


def test_a_hang_keeps_earlier_figures_and_shows_where_it_was(tmp_path):
    summary, scheduler = project(tmp_path, test_hangs=HANGS)
    tests = [f"test_hangs.py::test_{name}" for name in ("first", "hangs", "last")]
    job = PytestJob("hangs", [str(tmp_path)], tmp_path, tests)
    summary.stages["steps"] = [job]
    job.start(), job.release()
    while not job.ended and job.outcome()["running"] != tests[1]:
        time.sleep(0.02), job.poll()
    scheduler.in_turn([job], time.monotonic() + 0.3)
    report = json.loads(summary.path.read_text())
    outcome = report["stages"]["steps"]["hangs"]
    assert (outcome["state"], outcome["not_run"], report["figures"]) == ("timed out", tests[2:], {tests[0]: {"ms": 1}})
    assert "in test_hangs" in outcome["failed"][tests[1]]


class StandIn(Job):
    """Like a pytest job it waits for its release, but it starts in milliseconds."""

    ready = True

    def __init__(self, name, code, folder, needs=None):
        super().__init__(name, python(f"import time; input(); {code}"), folder, needs)


def test_a_timed_job_runs_alone_and_one_that_hangs_leaves_time_for_the_next(tmp_path):
    summary, scheduler = project(tmp_path)
    first = StandIn("hangs", "time.sleep(600)", tmp_path)
    second = StandIn("next", "print(time.time())", tmp_path)
    summary.stages["steps"], start = [first, second], time.time()
    scheduler.in_turn([first, second], time.monotonic() + 1.5)
    assert (first.state, second.state) == ("timed out", "passed")
    assert float(second.log()) - start > 0.9


def test_a_failed_build_stops_only_the_jobs_that_need_it(tmp_path):
    summary, scheduler = project(tmp_path)
    build = StandIn("the build", "raise SystemExit('no nvcc')", tmp_path)
    jobs = summary.stages["values"] = [build, StandIn("cuda", "", tmp_path, build), StandIn("triton", "", tmp_path)]
    scheduler.together(jobs, time.monotonic() + 60)
    assert [job.state for job in jobs] == ["failed", "not run", "passed"]
    assert "no nvcc" in build.reason
    assert "no nvcc" in (tmp_path / "results/log.txt").read_text()


def test_each_stage_has_time_that_no_earlier_one_can_take():
    ends = [100, *deadlines(list(STAGES), 100, 570).values()]
    assert min(later - earlier for earlier, later in itertools.pairwise(ends)) >= 40
    assert ends[-1] == pytest.approx(670)


def test_one_spoilt_tile_or_bit_is_seen():
    expected = torch.randn(1024, 1000)
    found = expected.clone()
    found[64:128, 960:] *= 1.25
    error, tile_error = errors([expected, found], [expected, expected])
    assert error < 0.02
    assert tile_error == pytest.approx(0.25, rel=1e-3)
    found[5, 5] = math.nan
    assert all(map(math.isnan, errors([expected, found], [expected, expected])))
    assert not torch.equal(bits([torch.tensor(0.0)]), bits([torch.tensor(-0.0)]))


def test_steady_steps_pay_for_no_refresh():
    params = gpu_workloads.weights([(24, 16), (16, 24), (24, 16)], torch.device("cpu"))
    optimizer = gpu_workloads.steady_galore([{"params": params, **gpu_workloads.galore_keys(True)}], "reference", True)
    before = params[0].detach().clone()
    optimizer.step()
    assert not torch.equal(params[0], before)
    assert torch.equal(*(optimizer.state[param]["right_basis"] for param in params[::2]))
