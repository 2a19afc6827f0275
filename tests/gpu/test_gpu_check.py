"""`make gpu-check` reports failures and hangs as such."""

import sys

from benchmarks.gpu_check import run_pytest, run_stage


def test_a_stage_that_hangs_is_stopped_and_has_failed(tmp_path):
    stage = run_stage([sys.executable, "-c", "import time; time.sleep(600)"], tmp_path / "hang.log", 1)
    assert (stage["passed"], stage["timed_out"]) == (False, True)


def test_failures_are_named_and_stop_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = gpu\n")
    (tmp_path / "test_broken.py").write_text("raise ImportError('absent')\n")
    (tmp_path / "test_mixed.py").write_text(
        "import pytest\n"
        "pytestmark = pytest.mark.gpu\n"
        "def test_fails(): assert 1 == 2\n"
        "def test_skips(): pytest.skip('no second GPU')\n"
        "def test_passes(): assert 1 == 1\n"
    )
    stage = run_pytest("tests", [str(tmp_path)], tmp_path, 120)
    assert (stage["passed"], stage["timed_out"], stage["passed_tests"]) == (False, False, 1)
    assert stage["skipped"] == {"test_mixed::test_skips": "no second GPU"}
    assert sorted(stage["failed"]) == ["::test_broken", "test_mixed::test_fails"]
