"""A job is a command in a process of its own, and what has become of it."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]


class Job:
    """Its `state` goes from "waiting" through "running" to "passed", "failed", "crashed", "timed out" or "not run"."""

    def __init__(self, name: str, command: Sequence[str], scratch: Path, needs: "Job | None" = None) -> None:
        self.name, self.command, self.needs = name, list(command), needs
        self.state, self.reason, self.seconds = "waiting", "", 0.0
        self._folder = Path(tempfile.mkdtemp(dir=scratch))
        self._log = self._folder / "log"
        self._log.touch()
        self._process: subprocess.Popen[bytes] | None = None
        self._released: float | None = None
        self._stopping = False

    @property
    def ended(self) -> bool:
        return self.state not in ("waiting", "running")

    def start(self) -> None:
        """Start the process. A pytest job imports what it needs, and then waits for `release`."""
        paths = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}
        with self._log.open("a") as log:
            self._process = subprocess.Popen(
                self.command,
                cwd=ROOT,
                env=environment,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # So that a signal reaches its compilers too.
            )
        self.state = "running"

    def release(self) -> None:
        self._released = self._released or time.monotonic()
        if self._process and self._process.stdin and not self._process.stdin.closed:
            # If the process has died, `poll` reports that.
            with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
                pipe.write(b"\n")

    def poll(self) -> None:
        if self._process and (status := self._process.poll()) is not None:
            self._signal(signal.SIGKILL)  # Whatever it left behind would disturb a later timing.
            self._process = None
            self.seconds = time.monotonic() - self._released if self._released else 0.0
            self._exited(status)

    def stop(self, signal_number: signal.Signals) -> None:
        """Its time is up. This does not wait for the process."""
        self._stopping = True
        self._signal(signal_number)
        if self.state == "waiting":
            self.end("not run", "no time was left")

    def end(self, state: str, reason: str = "") -> None:
        self.state, self.reason, self._process = state, reason, None

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def outcome(self) -> dict[str, Any]:
        return {"state": self.state, "seconds": round(self.seconds, 1), "reason": self.reason}

    def _exited(self, status: int) -> None:
        state = "timed out" if self._stopping else "crashed" if status < 0 else "failed" if status else "passed"
        self.end(state, "" if state == "passed" else self._last_words(status))

    def _last_words(self, status: int) -> str:
        """How the process ended, and the end of its log, or the start of the stack that Python dumped there."""
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        log = self.log()
        stack = log.rfind("Current thread 0x") if status < 0 else -1
        return f"{how}\n{log[stack : stack + 1500] if stack >= 0 else log[-1500:]}"

    def _signal(self, signal_number: signal.Signals) -> None:
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal_number)


class PytestJob(Job):
    """Runs `tests`, or without any lists those marked `gpu`. After a crash, a new process takes the tests left."""

    def __init__(
        self, name: str, arguments: Sequence[str], scratch: Path, tests: Sequence[str] = (), needs: Job | None = None
    ) -> None:
        super().__init__(name, [sys.executable, "-m", "pytest", *arguments], scratch, needs)
        self._events, self._only = self._folder / "events", self._folder / "only"
        self._events.touch()
        # Captured output would be lost in a crash, so nothing is captured.
        self.command += ["-p", "benchmarks.gpu_check.plugin", "-p", "no:cacheprovider", f"--events={self._events}"]
        self.command += ["-q", "-s", "--tb=short", "--no-summary", "--continue-on-collection-errors"]
        self.command += [f"--only={self._only}" if tests else "--collect-only"]
        self.ready = False
        self.listed: list[dict[str, Any]] = []
        self.figures: dict[str, dict[str, Any]] = {}
        self._left, self._passed = list(tests), 0
        self._unpassed: dict[str, dict[str, str]] = {"failed": {}, "skipped": {}}
        self._current: str | None = None
        self._bytes_read = self._left_at_start = 0
        self._crash = ""

    def start(self) -> None:
        self._only.write_text(json.dumps(self._left))
        self._left_at_start = len(self._left)
        super().start()

    def poll(self) -> None:
        self._read_events()
        super().poll()

    def outcome(self) -> dict[str, Any]:
        tests = {kind: dict(reasons) for kind, reasons in self._unpassed.items()}
        left = {"running": self._current, "not_run": list(self._left)}
        return super().outcome() | {"passed_tests": self._passed, **tests, **left}

    def _exited(self, status: int) -> None:
        self._read_events()
        if self._current:
            reason = f"{'timed out' if self._stopping else 'crashed'}: {self._last_words(status)}"
            self._unpassed["failed"][self._current], self._current = reason, None
            self._crash = self._crash if self._stopping else self._last_words(status)
        if 0 < len(self._left) < self._left_at_start and not self._stopping:
            self.start()
            self.release()
        elif self._crash and not self._stopping:
            self.end("crashed", self._crash)
        elif status == 0 and (self._left or self._unpassed["failed"]) and not self._stopping:
            self.end("failed", "a test failed or did not run")
        else:
            super()._exited(status)

    def _read_events(self) -> None:
        with self._events.open("rb") as file:
            file.seek(self._bytes_read)
            lines = [line for line in file.read().splitlines(keepends=True) if line.endswith(b"\n")]
        self._bytes_read += sum(map(len, lines))
        for line in lines:
            self._note(json.loads(line, parse_constant=str))  # JSON has no NaN, so it becomes a string.

    def _note(self, event: dict[str, Any]) -> None:
        kind, test = event["kind"], event.get("test", "")
        if kind == "listed":
            self.listed.append(event)
        elif kind == "ready":
            self.ready = True
        elif kind == "started":
            self._current = test
            self._left.remove(test)
        elif kind == "ended":
            self._current = None
            self._passed += not any(test in reasons for reasons in self._unpassed.values())
            self.figures |= {test: event["figures"]} if event["figures"] else {}
        else:
            self._unpassed[kind].setdefault(test, event["reason"])  # The first failure is the cause of any other.
