"""The pytest plugin in each process. It appends every event to a file at once, so a crash loses none."""

import faulthandler
import json
import signal
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

GPU_BACKENDS = ("triton", "cuda")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--events", type=Path, help="the file that receives a line of JSON for each event")
    parser.addoption("--only", type=Path, help="a JSON list of the tests to run, once a line arrives on stdin")


def pytest_configure(config: pytest.Config) -> None:
    faulthandler.register(signal.SIGTERM, chain=True)  # The log then shows where a stopped process hung.
    config.pluginmanager.register(Reporter(config.getoption("--events"), config.getoption("--only")))


class Reporter:
    """Lists the tests marked `gpu`, or, given `only`, runs those."""

    def __init__(self, events: Path, only: Path | None) -> None:
        self._events = events
        self._only = None if only is None else set(json.loads(only.read_text()))

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        marks = list(item.iter_markers("gpu"))
        if marks and self._only is None:
            options = {key: value for mark in reversed(marks) for key, value in mark.kwargs.items()}
            params = item.callspec.params if hasattr(item, "callspec") else {}
            backend = params.get("backend", params.get("variant"))
            self._emit(
                "listed",
                test=item.nodeid,
                file=str(item.path),
                backend=backend if backend in GPU_BACKENDS else None,
                family=options.get("family", item.nodeid.partition(".py")[0]),
                stage=options.get("stage"),
            )

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._emit_unless_passed(report)

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if self._only is None or item.nodeid in self._only]

    def pytest_collection_finish(self) -> None:
        if self._only is not None:
            self._emit("ready")
            if not sys.stdin.readline():
                pytest.exit("the process that started this one has gone")

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._emit("started", test=nodeid)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        try:
            yield
        finally:
            _wait_for_the_gpu(item.session)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._emit_unless_passed(report)
        if report.when == "teardown":
            self._emit("ended", test=report.nodeid, figures=dict(report.user_properties))

    def _emit_unless_passed(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        if report.failed:
            print(f"\n{report.nodeid}\n{report.longreprtext}", flush=True)
            self._emit("failed", test=report.nodeid, reason=report.longreprtext[-2000:])
        elif report.skipped:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
            self._emit("skipped", test=report.nodeid, reason=reason.removeprefix("Skipped: "))

    def _emit(self, kind: str, **fields: Any) -> None:
        with self._events.open("a") as file:
            file.write(json.dumps({"kind": kind, **fields}) + "\n")


def _wait_for_the_gpu(session: pytest.Session) -> None:
    """Blame a kernel's error on the test that launched it, and end the process: every later CUDA call would fail."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        session.shouldstop = "a CUDA error lasts as long as its process"
        raise
    torch.cuda.empty_cache()  # Other processes share the GPU's memory.
